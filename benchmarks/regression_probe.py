"""One side of `benchmarks.regression`. It prints a line at its first result, and then times a burst for each line read.

It runs on another commit's code, so it uses only public names and that commit's own training jobs.
"""

import pickle
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import tensorkiln as kiln

BURST_SECONDS = 0.08
THREADS = 2


def prepared(how: str, artifact: Path, model: Path | None = None, feeds: dict | None = None, job: str = "") -> Callable:
    if job:
        import torch

        from benchmarks.training import JOBS, contender

        torch.set_num_threads(THREADS)
        torch.manual_seed(0)
        chosen = JOBS[job]
        batch = torch.randn(chosen.shape), torch.randint(chosen.classes, chosen.shape[:1])
        return contender(how, chosen, chosen.network(), batch, "cpu")
    compiled = kiln.load(artifact, threads=THREADS) if how == "loaded" else kiln.compile(model, threads=THREADS)
    if how == "saved":
        compiled.save(artifact)
    return partial(compiled.run, feeds)


def main(request: Path) -> None:
    call = prepared(**pickle.loads(request.read_bytes()))
    call()
    print(flush=True)
    for _ in sys.stdin:
        times, deadline = [], time.perf_counter() + BURST_SECONDS
        while (start := time.perf_counter()) < deadline:
            call()
            times.append(time.perf_counter() - start)
        print(sorted(times)[(len(times) - 1) // 2], flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
