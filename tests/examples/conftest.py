from importlib.util import find_spec

collect_ignore = [] if find_spec("torch") else ["test_diffusion.py", "test_train_mnist.py"]
