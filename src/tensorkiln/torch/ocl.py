"""Importing this makes "ocl" PyTorch's accelerator at once, even where there is another such as CUDA."""

from tensorkiln.torch.eager.registration import make_accelerator

make_accelerator()
