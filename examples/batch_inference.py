"""Run a model over every row of some Parquet files, on one machine or many, with Ray Data.

Usage: python examples/batch_inference.py model.onnx rows/ results/ [--workers 8] [--address auto]

Each input of the model is the column of its name, and each output becomes a column. The model is compiled once, here.
The workers of a machine all map one file, so they share its weights. If one dies, Ray starts another and repeats only
the unfinished work.
"""

import argparse
import os
import site
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import tensorkiln as kiln

Batch = dict[str, np.ndarray]


class Predictor:
    """The Ray actor, one for each worker."""

    def __init__(self, reference) -> None:
        import ray

        self.model: kiln.Model = ray.get(reference)

    def __call__(self, batch: Batch) -> Batch:
        feeds = {port.name: _as_tensor(batch.pop(port.name), port.dtype) for port in self.model.inputs}
        return batch | self.model.run(feeds)


def _as_tensor(column: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A column of lists comes as an array of arrays, and Parquet's writers prefer 64-bit types."""
    if column.dtype == object:
        return np.stack([_as_tensor(np.asarray(row), dtype) for row in column])
    return column.astype(dtype, casting="same_kind", copy=False)


def predict(model: kiln.Model, rows, *, workers: int, threads: int = 1, batch_size: int = 64, predictor=Predictor):
    """From one `ray.data.Dataset` to another, which has the model's outputs in place of its inputs."""
    import ray

    return rows.map_batches(
        predictor,
        # The object store sends the model to each machine once, however many workers start there.
        fn_constructor_args=(ray.put(model),),
        compute=ray.data.ActorPoolStrategy(size=workers),
        batch_size=batch_size,
        num_cpus=threads,
    )


@contextmanager
def cluster(address: str | None, cpus: int) -> Iterator[None]:
    """The cluster at that address, or else one on this machine that contacts nothing beyond loopback."""
    with tempfile.TemporaryDirectory() as home:
        if address is None:
            # Without the first, Ray finds its own address with a socket towards a public name server.
            os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
        import ray

        if address is None:
            with _home_of_a_known_cluster(Path(home)):
                # Ray asks a cloud's metadata service about any TPU that it finds.
                ray.init("local", num_cpus=cpus, resources={"TPU": 0}, include_dashboard=False)
        else:
            ray.init(address)
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def _home_of_a_known_cluster(home: Path) -> Iterator[None]:
    """Even with statistics off, Ray asks metadata services which cloud this is, unless a file in $HOME tells it."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    before = dict(os.environ)
    os.environ.update(HOME=str(home), PYTHONUSERBASE=site.getuserbase())
    try:
        yield
    finally:
        for name in ("HOME", "PYTHONUSERBASE"):
            os.environ.update({name: before[name]}) if name in before else os.environ.pop(name)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="an ONNX file, or hf:owner/repo/file.onnx")
    parser.add_argument("rows", help="a Parquet file, or a folder of them")
    parser.add_argument("results", help="the folder to write to")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="of each worker")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--target", action="append", help="once for each kind of CPU in the cluster, such as avx2")
    parser.add_argument("--address", help="of a running cluster; the default starts one on this machine")
    options = parser.parse_args(arguments)

    model = kiln.compile(options.model, threads=options.threads, target=options.target)
    # One more CPU reads and writes.
    with cluster(options.address, cpus=options.workers * options.threads + 1):
        import ray

        rows = ray.data.read_parquet(options.rows)
        sizes = {"workers": options.workers, "threads": options.threads, "batch_size": options.batch_size}
        predict(model, rows, **sizes).write_parquet(options.results)
    print(f"Wrote {', '.join(port.name for port in model.outputs)} to {options.results}")


if __name__ == "__main__":
    main()
