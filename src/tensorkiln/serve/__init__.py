"""A model as an ASGI application. `kiln serve` runs it on uvicorn."""

from tensorkiln.errors import UnsupportedError

try:
    from tensorkiln.serve.app import application
except ModuleNotFoundError as error:
    raise UnsupportedError(f'serving needs {error.name}. Run `pip install "tensorkiln[serve]"`.') from None
from tensorkiln.serve.limits import Limits

__all__ = ["Limits", "application"]
