"""Imported first, to say what to install before anything else fails for lack of PyTorch."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("tensorkiln.torch needs PyTorch: pip install 'tensorkiln[torch]'", name="torch")
