"""The release. It stands alone so that both the package and its build can read it."""

__version__ = "0.2.0"
