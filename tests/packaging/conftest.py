import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def requirements(tmp_path_factory, pytestconfig):
    """The URLs of a wheel and of the repository, both of the last commit."""
    url, folder = f"git+{pytestconfig.rootpath.as_uri()}", tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", url], cwd=folder, check=True)
    (wheel,) = folder.glob("tensorkiln-*-py3-none-any.whl")
    return {"wheel": wheel.as_uri(), "git": url}
