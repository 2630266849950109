"""Keras 3, through the front end of whichever back end it runs on: TensorFlow, JAX or PyTorch."""
