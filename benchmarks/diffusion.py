"""Stable Diffusion XL's sizes, from artifacts: `python -m benchmarks.diffusion unet|vae [--target NAME]...`.

Each artifact runs once in a fresh process, whose peak memory includes Python and the mapped weights. The error is
against PyTorch in fp32. The weights are seeded. Preparing the UNet takes 13 GB of memory and 10 GB of disk.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import tensorkiln as kiln
from benchmarks import report
from benchmarks.engines import OURS
from tensorkiln.diagnostics.benchmark import relative_error
from tensorkiln.settings import CACHE_FOLDER_VARIABLE

#: The precision of each network, and the most bytes and error that it is allowed.
CASES = {"unet": ("fp16", 8e9, 1e-2), "vae": (None, 6e9, 1e-4)}
TITLES = {
    "unet": "SDXL UNet (seeded weights), fp16, batch 2, 128×128 latent",
    "vae": "Stable Diffusion VAE decoder (seeded weights), fp32, to 1024×1024",
}


def prepare(name: str, artifacts: dict[str | None, Path]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Writes an artifact for each target, and gives the inputs and PyTorch's result."""
    import torch

    from benchmarks.exports import diffusion_networks as networks

    if name == "unet":
        module, added = networks.sdxl_unet(), {"text_embeds": torch.randn(2, 1280)}
        added["time_ids"] = torch.tensor([[1024.0, 1024, 0, 0, 1024, 1024]] * 2)
        inputs = {"sample": torch.randn(2, 4, 128, 128), "timestep": torch.tensor(999.0)}
        inputs |= {"encoder_hidden_states": torch.randn(2, 77, 2048), "added_cond_kwargs": added}
    else:
        module, inputs = networks.Decoder(networks.sd15_vae()), {"latent": torch.randn(1, 4, 128, 128)}
    with torch.no_grad():
        # An exported program needs no examples, which `precision="fp16"` would run the model on.
        program = torch.export.export(module, (), inputs)
        for target, path in artifacts.items():
            with tempfile.TemporaryDirectory(dir=path.parent) as os.environ[CACHE_FOLDER_VARIABLE]:
                model = kiln.compile(program, precision=CASES[name][0], target=target)
                model.save(path)
        leaves = torch.utils._pytree.tree_leaves
        feeds = {port.name: leaf.numpy() for port, leaf in zip(model.inputs, leaves(inputs), strict=True)}
        return feeds, leaves(module(**inputs))[0].numpy()


def run(artifact: Path, feeds: dict[str, np.ndarray]) -> tuple[np.ndarray, int, float]:
    """The result, the process's peak memory, and the processor time of the call."""
    model, start = kiln.load(artifact), time.process_time()
    result = model(**feeds)
    status = Path("/proc/self/status").read_text()
    peak, private = (1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0]) for field in ("VmHWM", "RssAnon"))
    # A machine that is short of memory drops mapped weights behind the run, which would flatter the peak.
    return result, max(peak, private + artifact.stat().st_size), time.process_time() - start


def in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.diffusion", description=__doc__)
    parser.add_argument("network", choices=CASES)
    parser.add_argument("--target", action="append", help="[default: this machine]")
    report.add_record_option(parser)
    options = parser.parse_args()
    _, most_bytes, most_error = CASES[options.network]
    status = 0
    with tempfile.TemporaryDirectory() as folder:
        artifacts = {target: Path(folder, f"{target}.kiln") for target in options.target or [None]}
        feeds, expected = in_fresh_process(prepare, options.network, artifacts)
        for target, path in artifacts.items():
            result, peak, seconds = in_fresh_process(run, path, feeds)
            error = relative_error(result, expected)
            figures = {
                "artifact_bytes": path.stat().st_size,
                "peak_bytes": peak,
                "error": error,
                "cpu_seconds": seconds,
            }
            is_ok = peak <= most_bytes and error <= most_error
            outcome = report.Result(options.network, TITLES[options.network], {OURS: figures}, ok=is_ok)
            legend = f"The limits are {most_bytes / 1e9:.0f} GB and an error of {most_error:.0e}."
            status |= report.finish("diffusion", legend, [outcome], peers=[], machine=options.record, target=target)
    return status


if __name__ == "__main__":
    sys.exit(main())
