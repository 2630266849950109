"""Digests of the code that a checkout generates, to show that a refactoring has changed none of it.

    git worktree add ../before HEAD~1
    python -m tools.kernel_digest ../before .

With two checkouts it lists what differs, and exits with 1 if a kernel does. It uses only the public interface and the
documented `.kiln` format, so it can measure any commit.
"""

import argparse
import hashlib
import json
import os
import pickle
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

TARGETS = ["avx2", "avx512-vnni", "opencl"]
PRECISIONS = [None, "fp16", "int8"]
_SHT_PROGBITS = 1

#: Each graph with the shapes of its weights. Together they reach every tuned kernel of inference.
GRAPHS = {
    "encoder": (
        """(int64[B, L] ids, float[B, 1, 1, L] mask) => (float[B, 1, 256] y) {
            embedded = Gather(table, ids)
            x = LayerNormalization(embedded, gain)
            projected = MatMul(x, square)
            heads = Constant<value_ints = [0, 0, 4, 64]>()
            split = Reshape(projected, heads)
            q = Transpose<perm = [0, 2, 1, 3]>(split)
            k = Transpose<perm = [0, 2, 3, 1]>(split)
            scores = MatMul(q, k)
            masked = Add(scores, mask)
            shares = Softmax(masked)
            mixed = MatMul(shares, q)
            rows = Transpose<perm = [0, 2, 1, 3]>(mixed)
            width = Constant<value_ints = [0, 0, 256]>()
            joined = Reshape(rows, width)
            hidden = MatMul(joined, up)
            active = Gelu(hidden)
            out = MatMul(active, down)
            residual = Add(out, x)
            length = Constant<value_ints = [1]>()
            y = ReduceMean(residual, length)
        }""",
        {"table": (100, 256), "gain": (256,), "square": (256, 256), "up": (256, 1024), "down": (1024, 256)},
    ),
    "convnet": (
        """(float[N, 3, H, W] x) => (float[N, 10] y, float[N, 64, U, V] map) {
            a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, stem)
            b = Relu(a)
            c = Conv<pads = [1, 1, 1, 1]>(b, winograd, gain)
            d = InstanceNormalization(c, gain, gain)
            e = Conv<pads = [1, 1, 1, 1], group = 64>(d, depthwise)
            f = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(e)
            map = ConvTranspose<strides = [2, 2]>(f, winograd)
            g = Conv(f, pointwise)
            h = GlobalAveragePool(g)
            i = Flatten(h)
            j = Gemm(i, classes)
            y = Softmax(j)
        }""",
        {
            "stem": (64, 3, 3, 3),
            "winograd": (64, 64, 3, 3),
            "gain": (64,),
            "depthwise": (64, 1, 3, 3),
            "pointwise": (1024, 64, 1, 1),
            "classes": (1024, 10),
        },
    ),
    "decoder": (
        """(float[1, 1, 256] x, float[1, 2, P, 64] keys, float[1, 2, P, 64] values)
            => (int64[1, 1, 5] best, float[1, 2, T, 64] all_keys, float[1, 2, T, 64] all_values) {
            normal = RMSNormalization(x, gain)
            levels = Cast<to = 2>(packed)
            q = com.microsoft.MatMulNBits<K = 256, N = 256, bits = 4, block_size = 32>(normal, levels, scales)
            kv = MatMul(normal, shared)
            y, all_keys, all_values = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1>(
                q, kv, kv, , keys, values)
            five = Constant<value_ints = [5]>()
            top, best = TopK(y, five)
        }""",
        {"gain": (256,), "packed": (256, 8, 16), "scales": (2048,), "shared": (256, 128)},
    ),
    "recurrent": (
        """(float[T, N, 32] x) => (float[T, 1, N, 64] y) {
            states = LSTM<hidden_size = 64>(x, inputs, hidden)
            time = Constant<value_int = 0>()
            y = CumSum(states, time)
        }""",
        {"inputs": (1, 256, 32), "hidden": (1, 256, 64)},
    ),
}


class Digest(NamedTuple):
    kernels: str
    #: The host program and its support functions, which a change of the runtime may well alter.
    host: str


def onnx_model(graph: str, shapes: dict[str, tuple[int, ...]]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]> model {graph}')
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.random(shape, np.float32), name))
    return model


def train(device: str) -> None:
    """One step of a network that reaches the tuned kernels of gradients, for this machine."""
    import torch
    from torch import nn

    import tensorkiln.torch

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            layers = nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, groups=64)
            self.image = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Conv2d(64, 64, 3, stride=2), nn.Flatten(2))
            self.words, self.norm, self.classes = nn.Embedding(50, 64), nn.LayerNorm(64), nn.Linear(64, 10)

        def forward(self, image: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            pixels, words = self.image(image).mT[:, None], self.norm(self.words(ids))[:, None]
            return self.classes(nn.functional.scaled_dot_product_attention(words, pixels, pixels).mean((1, 2)))

    model = Network()
    optimizer = torch.optim.AdamW(model.parameters())
    step = tensorkiln.torch.train_step(model, nn.functional.cross_entropy, optimizer, device=device)
    step((torch.ones(8, 32, 32, 32), torch.ones(8, 6, dtype=torch.int64)), torch.ones(8, dtype=torch.int64))


def jobs(files: list[Path], targets: list[str], training: bool) -> Iterator[tuple[str, Callable[[], Any]]]:
    import tensorkiln as kiln

    models = {path.name: path for path in files} or {name: onnx_model(*graph) for name, graph in GRAPHS.items()}
    for name, model in models.items():
        for precision in PRECISIONS:
            for target in targets:
                job = partial(kiln.compile, model, precision=precision, target=target)
                yield f"{name} {precision or 'fp32'} {target}", job
    for device in ("cpu", "opencl") if training else ():
        yield f"training {device}", partial(train, device)


def machine_code(elf: bytes) -> bytes:
    """An object's code and constants, without its symbols: a kernel's is made of its operators' names."""
    (headers,), (size, count) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<HH", elf, 58)
    sections = (struct.unpack_from("<4xI16xQQ", elf, headers + size * number) for number in range(count))
    return b"".join(elf[start : start + length] for kind, start, length in sections if kind == _SHT_PROGBITS)


def digest_of(artifacts: list[Path]) -> Digest:
    kernels, host = [], []
    for path in artifacts:
        content = path.read_bytes()
        for variant in json.loads(content[int.from_bytes(content[32:40], "little") :])["variants"]:
            sources = [place for name, place in variant.get("attachments", {}).items() if name.startswith("source/")]
            objects = [machine_code(content[start : start + size]) for start, size in variant["objects"]]
            host += objects[:2]
            kernels += objects[2:] + [content[start : start + size] for start, size in sources]
    if not kernels:
        sys.exit("A job left no kernel in the cache.")
    return Digest(*(hashlib.sha256(b"".join(sorted(parts))).hexdigest()[:16] for parts in (kernels, host)))


def measure_here(arguments: argparse.Namespace) -> dict[str, tuple[str, ...]]:
    digests = {}
    for name, job in jobs(arguments.model, arguments.target or TARGETS, not arguments.no_training):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            os.environ["TENSORKILN_CACHE_DIR"] = cache
            job()
            digests[name] = tuple(digest_of(list(Path(cache).rglob("*.kiln"))))
    return digests


def measure(checkout: Path) -> dict[str, Digest]:
    command = [sys.executable, "-P", __file__, *sys.argv[1:], "--here"]
    folders = checkout.resolve() / "src", Path(__file__).resolve().parents[1] / "tests" / "pocl_workaround"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    printed = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout
    return {name: Digest(*digest) for name, digest in pickle.loads(printed).items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("before", type=Path, help="the top folder of a checkout")
    parser.add_argument("after", type=Path, nargs="?", help="another, to compare it with")
    parser.add_argument("--model", type=Path, action="append", default=[], help="an ONNX file, in place of ours")
    parser.add_argument("--target", action="append", help=f"default: {' '.join(TARGETS)}")
    parser.add_argument("--no-training", action="store_true", help="leave out the steps that need PyTorch")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        pickle.dump(measure_here(arguments), sys.stdout.buffer)
        return 0
    checkouts = [checkout for checkout in (arguments.before, arguments.after) if checkout]
    for checkout in checkouts:
        if not (checkout / "src" / "tensorkiln").is_dir():
            parser.error(f"'{checkout}' is not a checkout of Tensorkiln")
    results = [measure(checkout) for checkout in checkouts]
    before, after = results[0], results[-1]
    for name, digest in after.items():
        changed = [part for part, old, new in zip(Digest._fields, before[name], digest, strict=True) if old != new]
        print(f"{name:32}kernels {digest.kernels}  host {digest.host}", *(f" CHANGED: {part}" for part in changed))
    return int(any(before[name].kernels != digest.kernels for name, digest in after.items()))


if __name__ == "__main__":
    sys.exit(main())
