"""All that Tensorkiln uses of PyTorch's private interface, so that a new release can break only this package.

It knows nothing of the rest of Tensorkiln. `tools/check_imports.py` refuses such a use anywhere else.
"""
