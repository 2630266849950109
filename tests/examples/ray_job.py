"""The example's job on a local cluster, in which a worker is killed in the middle of a batch. Ray wants a process."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import tensorkiln as kiln
from examples.batch_inference import Predictor, cluster, predict

ROWS, BLOCKS = 400, 8


def main(folder):
    class Watched(Predictor):
        def __call__(self, batch):
            artifact = self.model.specializer.executable.artifact
            facts = {"file": str(artifact.path), "has_compiler": "tensorkiln.pipeline" in sys.modules}
            (folder / f"{os.getpid()}.worker").write_text(json.dumps(facts))
            results = super().__call__(batch)
            if ROWS // 2 + 30 in results["id"] and not (folder / "victim").is_symlink():
                (folder / "victim").symlink_to(str(os.getpid()))
                time.sleep(600)
            return results

    def kill_the_victim():
        while not (folder / "victim").is_symlink():
            time.sleep(0.05)
        os.kill(int((folder / "victim").readlink().name), signal.SIGKILL)

    model, x = kiln.compile(folder / "model.onnx", threads=1), np.load(folder / "x.npy")
    threading.Thread(target=kill_the_victim, daemon=True).start()
    with cluster(None, cpus=2):
        import ray

        rows = ray.data.from_items([{"id": n, "x": row} for n, row in enumerate(x)], override_num_blocks=BLOCKS)
        results = predict(model, rows, workers=1, batch_size=10, predictor=Watched).take_all()
    np.savez(folder / "results.npz", id=[row["id"] for row in results], y=[row["y"] for row in results])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
