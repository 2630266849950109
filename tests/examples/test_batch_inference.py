"""The example for Ray Data, on a cluster of this machine."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import tensorkiln as kiln
from tests.api.kinds import assert_close, dense, written
from tests.examples.ray_job import ROWS
from tests.frontends.onnx.spelling import normal

pytestmark = [pytest.mark.extended, pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")]

X = normal(ROWS, 64)


def python(config, *arguments):
    subprocess.run([sys.executable, *map(str, arguments)], cwd=config.rootpath, check=True, timeout=600)


def assert_once_and_right(ids, y):
    assert sorted(ids) == list(range(ROWS))
    assert_close(y, dense(X[ids]))


def test_every_row_comes_out_once_though_a_worker_is_killed(tmp_path, pytestconfig):
    model = kiln.compile(written(tmp_path))
    np.save(tmp_path / "x.npy", X)
    python(pytestconfig, "-m", "tests.examples.ray_job", tmp_path)

    results = np.load(tmp_path / "results.npz")
    assert_once_and_right(results["id"], results["y"])
    workers = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.worker")}
    assert (tmp_path / "victim").readlink().name in workers
    assert (
        list(workers.values()) == [{"file": str(model.specializer.executable.artifact.path), "has_compiler": False}] * 2
    )


@pytest.mark.large
def test_from_parquet_to_parquet(tmp_path, pytestconfig):
    import pyarrow
    from pyarrow import parquet

    parquet.write_table(pyarrow.table({"id": range(ROWS), "x": X.tolist()}), tmp_path / "rows.parquet")
    python(pytestconfig, "examples/batch_inference.py", written(tmp_path), tmp_path / "rows.parquet", tmp_path / "out")
    results = parquet.read_table(tmp_path / "out").to_pydict()
    assert_once_and_right(results["id"], np.array(results["y"]))
