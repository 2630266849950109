"""PyTorch's OpInfo samples in fp32, forward and backward, held against eager PyTorch on the CPU.

    python -m tests.large.opinfo compile add nn.functional.conv2d
    python -m tests.large.opinfo ocl --shard 3/8 --samples 2 --log results.jsonl

With a log, a run takes up where the last one stopped, and an operator that ended the process counts as a crash.
"""

import argparse
import copy
import json
import random
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils import _pytree as pytree

import tensorkiln as kiln
import tensorkiln.torch
from tensorkiln.torch import compiler
from tensorkiln.torch.eager import fallback

#: Their elements are undefined, or drawn by a generator of the device's. Only shapes and types are compared.
UNPREDICTABLE = ("empty", "resize_", "resize_as_", "nn.functional.dropout")
#: From the best to the worst. "refused" is a clear error for a sparse tensor, and "fallback" is right too.
#: So is "drawn", for which PyTorch's generator gave random numbers and all else ran on our kernels.
STATUSES = ("right", "drawn", "fallback", "refused", "raises", "wrong", "crash")
FAILURES = STATUSES[4:]


@dataclass(frozen=True)
class Mode:
    """A way to run an operator."""

    device: str
    #: From the operator, as a function of no arguments, to what is called instead.
    wrap: Callable = lambda function: function
    #: Has the next fallback warn, though an earlier one has.
    forget_warnings: Callable[[], None] = lambda: None


class DrawnWarning(UserWarning):
    pass


def _compiled(function: Callable, dynamic: bool | None = None) -> Callable:
    """What Dynamo cannot capture runs in PyTorch with no warning of ours, and so do random draws. Both are noted."""

    def call():
        state = torch.get_rng_state()
        torch.compiler.reset()
        try:
            results = torch.compile(function, backend="tensorkiln", fullgraph=True, dynamic=dynamic)()
        except Exception as error:
            if _dynamo_captures(function, dynamic):
                raise
            warnings.warn(f"Dynamo breaks the graph: {str(error)[:200]}", compiler.FallbackWarning, stacklevel=1)
            torch.compiler.reset()
            results = torch.compile(function, backend="tensorkiln", dynamic=dynamic)()
        if not torch.equal(state, torch.get_rng_state()):
            warnings.warn("PyTorch draws the random numbers", DrawnWarning, stacklevel=1)
        return results

    return call


def _dynamo_captures(function: Callable, dynamic: bool | None) -> bool:
    torch.compiler.reset()
    try:
        torch.compile(function, backend="eager", fullgraph=True, dynamic=dynamic)()
    except Exception:
        return False
    return True


MODES = {
    "compile": Mode("cpu", _compiled, compiler._warned_of.clear),
    "dynamic": Mode("cpu", partial(_compiled, dynamic=True), compiler._warned_of.clear),
    "ocl": Mode("ocl", forget_warnings=fallback._warned_of.clear),
}


@dataclass(frozen=True)
class Outcome:
    operator: str
    status: str
    detail: str = ""
    seconds: float = 0.0


def operators(names: Sequence[str] = (), shard: str = "1/1") -> dict:
    """All that the CPU runs in fp32, or those named. Neighbours stay in one shard, since they share kernels."""
    found = {
        each.full_name: each
        for each in common_methods_invocations.op_db
        if torch.float32 in each.supported_dtypes("cpu")
    }
    found = {name: each for name, each in found.items() if not name.startswith("jiterator")}
    chosen, (number, count) = list(names or found), map(int, shard.split("/"))
    return {name: found[name] for name in chosen[len(chosen) * (number - 1) // count : len(chosen) * number // count]}


def check(operator, mode: Mode, samples: int | None = None) -> Outcome:
    """The worst outcome among that many of its samples, or all."""
    start, name = time.process_time(), operator.full_name
    torch.manual_seed(0)
    mode.forget_warnings()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        given = list(operator.sample_inputs("cpu", torch.float32, requires_grad=operator.supports_autograd))
        given = [sample for sample in given if not _drops_attention(name, sample)]
        chosen = random.Random(name).sample(given, min(samples or len(given), len(given)))
        # All are started before any is read, so that a device builds their kernels together.
        verdicts = [_start(operator, mode, sample) for sample in chosen]
        found = [verdict() for verdict in verdicts]
    found += [("fallback", str(x.message)) for x in caught if issubclass(x.category, tensorkiln.torch.FallbackWarning)]
    found += [("drawn", "") for x in caught if x.category is DrawnWarning]
    status, detail = max(found, key=lambda each: STATUSES.index(each[0]), default=("right", ""))
    return Outcome(name, status, detail, round(time.process_time() - start, 2))


def _drops_attention(name, sample) -> bool:
    return bool(sample.args[9] if name.endswith("multi_head_attention_forward") else sample.kwargs.get("dropout_p"))


def _start(operator, mode, sample) -> Callable[[], tuple[str, str]]:
    def failed(status, error):
        return status, f"{type(error).__name__}: {str(error)[:400]}\n{sample.summary()[:400]}"

    try:
        expected = _run(operator, Mode("cpu"), sample)
    except Exception:  # A few samples fail in PyTorch itself.
        return lambda: ("right", "")
    try:
        actual = _run(operator, mode, sample)
    except Exception as error:
        leaves = pytree.tree_leaves((sample.input, sample.args, expected))
        is_sparse = any(torch.is_tensor(x) and x.layout is not torch.strided for x in leaves)
        is_clear = isinstance(error, kiln.UnsupportedError | NotImplementedError)
        outcome = failed("refused" if is_sparse and is_clear else "raises", error)
        return lambda: outcome

    def verdict():
        try:
            pair = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), (actual, expected))
            if any(part in operator.name for part in UNPREDICTABLE):
                pair = pytree.tree_map_only(torch.Tensor, torch.zeros_like, pair)
            for index, (ours, theirs) in enumerate(zip(*pair, strict=True)):
                try:
                    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4, equal_nan=True)
                except AssertionError:
                    if not _is_as_accurate(ours, theirs, lambda: _run(operator, Mode("cpu"), _in_fp64(sample))[index]):
                        raise
        except Exception as error:
            return failed("wrong" if isinstance(error, AssertionError) else "raises", error)
        return "right", ""

    return verdict


def _is_as_accurate(ours, theirs, exact: Callable) -> bool:
    """For an ill-conditioned sample: whether we are at most twice as far from float64 as PyTorch's own fp32 is."""
    if not (torch.is_tensor(ours) and ours.dtype is theirs.dtype is torch.float32 and ours.shape == theirs.shape):
        return False
    reference = exact()
    return bool((ours - reference).abs().max() <= 2 * (theirs - reference).abs().max() < 0.01 * reference.abs().max())


def _in_fp64(sample):
    wide = copy.copy(sample)
    wide.input, wide.args, wide.kwargs = pytree.tree_map_only(
        _is_fp32, torch.Tensor.double, (sample.input, sample.args, sample.kwargs)
    )
    return wide


def _is_fp32(value) -> bool:
    return torch.is_tensor(value) and value.dtype is torch.float32


def _run(operator, mode, sample):
    """The results, the arguments afterwards, and the gradients."""
    arguments = pytree.tree_map_only(
        torch.Tensor, lambda x: _moved(x, mode.device), ((sample.input, *sample.args), sample.kwargs)
    )
    positional, named = arguments
    if "device" in named:
        named["device"] = mode.device
    if operator.name == "tensor_split":  # PyTorch takes its indices only from the CPU.
        positional = positional[0], *sample.args
    torch.manual_seed(0)
    # Samples of random operators set the seed themselves, which Dynamo cannot trace.
    with mock.patch.object(common_methods_invocations, "wrapper_set_seed", _unseeded):
        results = mode.wrap(lambda: operator.op(*positional, **named))()
    tensors = [x for x in pytree.tree_leaves(arguments) if torch.is_tensor(x)]
    inputs = [x for x in tensors if x.requires_grad]
    outputs = pytree.tree_leaves(sample.output_process_fn_grad(results))
    outputs = [y for y in outputs if torch.is_tensor(y) and y.requires_grad and y.layout is torch.strided]
    gradients = ()
    if inputs and outputs:
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randn(y.shape, dtype=_drawn(y), generator=generator).to(y) for y in outputs]
        gradients = torch.autograd.grad(outputs, inputs, weights, allow_unused=True, materialize_grads=True)
    return pytree.tree_leaves((results, tensors, gradients))


def _unseeded(function, *positional, **named):
    return function(*positional, **named)


def _drawn(y) -> torch.dtype:
    """The same numbers, whatever the precision."""
    return torch.complex64 if y.is_complex() else torch.float32


def _moved(x, device):
    """A copy with the same strides, and the same elements around it."""
    if x.layout is not torch.strided or x.is_conj() or x.is_neg():
        return x.detach().to(device, copy=True).requires_grad_(x.requires_grad)
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device, copy=True)
    return whole.as_strided(x.shape, x.stride(), x.storage_offset()).detach().requires_grad_(x.requires_grad)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("names", nargs="*", help="(default: all)")
    parser.add_argument("--shard", default="1/1")
    parser.add_argument("--samples", type=int, help="for each operator (default: all)")
    parser.add_argument("--log", type=Path)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="after which no operator is begun")
    arguments = parser.parse_args()
    log, end = arguments.log, time.monotonic() + arguments.seconds
    lines = log.read_text().splitlines() if log and log.exists() else []
    outcomes = {(outcome := Outcome(**json.loads(line))).operator: outcome for line in lines}

    def record(outcome):
        outcomes[outcome.operator] = outcome
        if log:
            with log.open("a") as file:
                print(json.dumps(asdict(outcome)), file=file)

    for name, operator in operators(arguments.names, arguments.shard).items():
        if (arguments.names or name not in outcomes) and time.monotonic() < end:
            record(Outcome(name, "crash"))
            record(outcome := check(operator, MODES[arguments.mode], arguments.samples))
            if outcome.status in FAILURES:
                print(f"{name}: {outcome.status}: {outcome.detail}", flush=True)
    counts = Counter(each.status for each in outcomes.values())
    print(", ".join(f"{counts[status]} {status}" for status in STATUSES))
    return int(any(counts[status] for status in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
