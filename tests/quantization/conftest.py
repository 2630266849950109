from tests.artifacts.conftest import cache_folder, command

__all__ = ["cache_folder", "command"]
