import numpy as np
import pytest

from tensorkiln import InputError
from tests.ops.single_node import Fed, Single, normal, whole


def pairs(spectrum, dtype=np.float32):
    return [np.stack([spectrum.real, spectrum.imag], -1).astype(dtype)]


@pytest.mark.parametrize("length", [1, 2, 30, 1024, 1031])
@pytest.mark.parametrize("inverse", [0, 1])
def test_complex_transform_of_a_fixed_length(length, inverse):
    x = normal(3, length, 2)
    expected = (np.fft.ifft if inverse else np.fft.fft)(x @ np.array([1, 1j]))
    Single("DFT", Fed(x, [1, 2]), inverse=inverse).check(expected=pairs(expected), tolerance=2e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_one_compilation_transforms_any_length(dtype, tolerance):
    transform = Single("DFT", Fed(normal(1, 1, 1, dtype=dtype), [2]), onesided=1)
    for length in (1, 2, 3, 64, 97, 50_001):
        x = normal(2, length, 1, dtype=dtype)
        transform.check(x, expected=pairs(np.fft.rfft(x[..., 0].astype(float)), dtype), tolerance=tolerance)
    with pytest.raises(InputError, match="at least 1"):
        transform(normal(2, 0, 1, dtype=dtype))


@pytest.mark.parametrize("length", [9, 16, 40])
def test_inverse_real_transform(length):
    x = normal(9, 2, 2)
    expected = np.fft.irfft(x @ np.array([1, 1j]), length, 0)[..., None].astype(np.float32)
    Single("DFT", Fed(x, [2]), np.array(length), np.array(0), inverse=1, onesided=1).check(expected=[expected])


@pytest.mark.parametrize(("length", "parts"), [(400, 1), (1024, 1), (20, 2)])
def test_short_time_transform(length, parts):
    signal, window = normal(2, 2000, parts), normal(length)
    frames = np.lib.stride_tricks.sliding_window_view(signal @ np.array([1, 1j])[:parts], length, 1)[:, ::160]
    expected = np.fft.fft(frames * window)[..., : length // 2 + 1 if parts == 1 else length]
    stft = Single("STFT", Fed(signal, [2]), np.array(160), window, onesided=int(parts == 1))
    stft.check(expected=pairs(expected))
    with pytest.raises(InputError, match="too short"):
        stft(signal[:, : length - 1])


@pytest.mark.parametrize("op_type", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows(op_type):
    assert Single(op_type, whole(401), periodic=0).check()(0)[0].shape == (0,)


def test_mel_weights():
    settings = np.array(80), np.array(400), np.array(16000), np.float32(0), np.float32(8000)
    Single("MelWeightMatrix", *settings).check()
    Single("MelWeightMatrix", *map(whole, settings)).check()
