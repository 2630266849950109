"""DFT, STFT, window functions and the mel filter bank."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, FLOAT64
from tensorkiln.errors import DynamicSizeError, ModelError
from tensorkiln.frontends.onnx.node import SourceNode, as_scalar, checked_axis, one_size, require_rank
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.matching import operands, source_of, split_number
from tensorkiln.ops.special import fft
from tensorkiln.ops.special.fft import Complex
from tensorkiln.sizes import Size


def _parts(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The real part, and the imaginary one if the last axis has it."""
    if not x.dtype.is_float or x.rank < 2:
        raise ModelError(f"needs a signal of floats with a last axis for their parts, but got {x.type}")
    if not isinstance(count := x.shape[-1], int):
        raise DynamicSizeError("needs to know when it is compiled whether its signal is real or complex", count)
    if count not in (1, 2):
        raise ModelError(f"needs a last size of 1 for real numbers or 2 for complex ones, but got {x.type}")
    parts = [ops.squeeze(ops.narrow(ops.upcast(x), -1, part, 1), -1) for part in range(count)]
    return parts[0], parts[1] if count == 2 else None


def _positive(size: Size, what: str) -> Size:
    ops.require(sizes.less(0, size), f"needs {what} of at least 1, but got {{0}}", size)
    return sizes.maximum(as_length(size, what), 1)


@converter("DFT")
def dft(node: SourceNode, x: Tensor, dft_length: Tensor | None = None, axis_input: Tensor | None = None) -> Tensor:
    if axis_input is None:
        given = node.integer("axis", 1 if node.opset < 20 else -2)
    else:
        given = node.known_integers(as_scalar(axis_input, "axis"))[0]
    if (axis := checked_axis(given, x.rank)) == x.rank - 1:
        raise ModelError("cannot transform the last axis, which holds the real and imaginary parts")
    real, imaginary = _parts(ops.move_axis(x, axis, -2))
    is_inverse, is_one_sided = node.flag("inverse"), node.flag("onesided")
    natural = 2 * (x.shape[axis] - 1) if is_inverse and is_one_sided else x.shape[axis]
    length = _positive(natural if dft_length is None else one_size(node, "dft_length", dft_length), "a length")
    parts: Sequence[Tensor]
    if is_inverse:
        z = Complex(real, imaginary or ops.full(real.shape, 0, real.dtype))
        parts = [fft.inverse_real_transform(z, length)] if is_one_sided else fft.inverse_transform(z.resized(length))
    else:
        count = length // 2 + 1 if is_one_sided else length
        parts = fft.transform(fft.resized(real, length), imaginary and fft.resized(imaginary, length), count)
    return _spectrum(node, ops.cast(ops.move_axis(ops.stack(parts, -1), -2, axis), x.dtype))


@converter("STFT")
def stft(
    node: SourceNode,
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
) -> Tensor:
    require_rank(signal, "a signal", 2, 3)
    real, imaginary = _parts(signal if signal.rank == 3 else ops.unsqueeze(signal, -1))
    total, step = real.shape[1], _positive(one_size(node, "frame_step", frame_step), "a step")
    length = total if frame_length is None else one_size(node, "frame_length", frame_length)
    if window is not None:
        if frame_length is not None:
            ops.require_equal(length, window.count, "got frames of {0}, but a window of {1}")
        length = window.count if frame_length is None or isinstance(window.count, int) else length
    length = _positive(length, "a frame length")
    parts = fft.transform(
        fft.frames(real, length, step),
        imaginary and fft.frames(imaginary, length, step),
        length // 2 + 1 if node.flag("onesided", True) else length,
        window and ops.cast(ops.with_shape(window, [length]), real.dtype),
    )
    return _spectrum(node, ops.cast(ops.stack(parts, -1), signal.dtype))


def _spectrum(node: SourceNode, x: Tensor) -> Tensor:
    node.scope.context.spectra.add(x)
    return x


def with_phase_of_zero(node: SourceNode, condition: Tensor, chosen: Tensor) -> Tensor:
    """The condition of a `Where`. The `y > 0` by which an exported `atan2` adds π to a spectrum's phase takes in 0.

    As PyTorch exports it, a negative real number has the phase -π, and not the π that a vocoder was trained on. ONNX
    Runtime escapes by a rounding error in the imaginary part of the first bin, where ours is exactly 0. Nothing can
    rely on the sign of such an error, so either result is the file's.
    """
    tested, turned = operands(condition, "less"), split_number(chosen, "add")
    if not tested or ops.number_in(tested[0]) != 0 or not turned or not math.isclose(turned[1], math.pi, rel_tol=1e-3):
        return condition
    source = tested[1]
    while source not in node.scope.context.spectra and isinstance(source.operator, ops.View | ops.Gather | ops.Cast):
        source = source_of(source)
    is_phase = source in node.scope.context.spectra and operands(turned[0], "atan")
    return ops.less_equal(*tested) if is_phase else condition


@converter("HannWindow", "HammingWindow", "BlackmanWindow")
def cosine_window(node: SourceNode, size: Tensor) -> Tensor:
    hamming = (node.number("alpha", 0.54), -node.number("beta", 0.46)) if node.opset >= 29 else (25 / 46, -21 / 46)
    level, *amplitudes = {"HannWindow": (0.5, -0.5), "BlackmanWindow": (0.42, -0.5, 0.08)}.get(node.op_type, hamming)
    length, dtype = as_length(one_size(node, "size", size), "a size"), node.dtype("output_datatype", FLOAT32)
    period = sizes.maximum(length if node.flag("periodic", True) else length - 1, 1)
    result = ops.scalar(level, FLOAT64 if dtype is FLOAT64 else FLOAT32)
    for harmonic, amplitude in enumerate(amplitudes, 1):
        wave = fft.roots_of_unity(ops.multiply(ops.iota(length), harmonic), period, result.dtype).real
        result = ops.add(result, ops.multiply(wave, amplitude))
    return ops.cast(result, dtype)


@converter("MelWeightMatrix")
def mel_weight_matrix(
    node: SourceNode, band_count: Tensor, dft_length: Tensor, sample_rate: Tensor, lowest: Tensor, highest: Tensor
) -> Tensor:
    bands = as_length(one_size(node, "num_mel_bins", band_count), "a number of bands")
    length = as_length(one_size(node, "dft_length", dft_length), "a length")
    dtype = FLOAT64 if lowest.is_constant and isinstance(bands, int) else lowest.dtype.computed
    # Mels are in proportion to log(1 + hertz / 700), and the constant of proportion cancels.
    low, high = (ops.elementwise("log1p", ops.divide(ops.cast(edge, dtype), 700)) for edge in (lowest, highest))
    step = ops.divide(ops.subtract(high, low), bands + 2)
    mels = ops.add(ops.multiply(ops.cast(ops.iota(bands + 2), dtype), step), low)
    hertz = ops.multiply(ops.elementwise("expm1", mels), 700)
    edges = ops.elementwise("floor", ops.divide(ops.multiply(hertz, length + 1), ops.cast(sample_rate, dtype)))
    left, center, right = (ops.narrow(edges, 0, start, bands) for start in range(3))
    bins = ops.unsqueeze(ops.cast(ops.iota(length // 2 + 1), dtype), 1)
    foot = ops.select(ops.less(bins, center), left, right)
    slopes = ops.maximum(ops.divide(ops.subtract(bins, foot), ops.subtract(center, foot)), 0)
    weights = ops.select(ops.equal(bins, center), 1, ops.select(ops.equal(foot, center), 0, slopes))
    return ops.cast(weights, node.dtype("output_datatype", FLOAT32))
