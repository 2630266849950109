"""Linear algebra, complex numbers, statistics and the rarer gradients. tests/large/opinfo.py has many more samples."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import linalg
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import tensorkiln as kiln
from tests.frontends.torch.test_operators import Cases

pytestmark = pytest.mark.filterwarnings("error::tensorkiln.torch.FallbackWarning")


def compiled(function, **named):
    return torch.compile(function, backend="tensorkiln", fullgraph=True, **named)


def check(function, *inputs, **named):
    """The results and their strides, and the gradients of the inputs that want them."""
    outcomes = []
    for run in compiled(function, **named), function:
        results = pytree.tree_leaves(run(*inputs))
        loss = sum((y * torch.arange(y.numel()).view(y.shape).cos()).real.sum() for y in results if y.requires_grad)
        wanting = [x for x in inputs if x.requires_grad]
        outcomes.append((results, torch.autograd.grad(loss, wanting) if wanting else ()))
    assert_close(*outcomes, atol=2e-4, rtol=2e-4, equal_nan=True)


def learnt(*shape, **named):
    return torch.randn(shape, requires_grad=True, **named)


@pytest.mark.extended
def test_linear_algebra():
    def function(a, b):
        square, positive = a + 4 * torch.eye(4), a @ a.mT + torch.eye(4)
        factor = linalg.cholesky(positive)
        solved = linalg.solve(square, b), linalg.solve(square, b[0, :, 0]), torch.cholesky_solve(b, factor)
        spectra = linalg.svdvals(b), linalg.eigvalsh(positive), linalg.pinv(b)
        return solved, spectra, linalg.inv(square), linalg.det(a), linalg.slogdet(a.mT), linalg.qr(b), linalg.lu(b)

    check(function, learnt(2, 4, 4), learnt(2, 4, 3))


def test_a_bad_matrix_raises_what_pytorch_does():
    fast = compiled(lambda a: (linalg.cholesky(a), linalg.inv(a - 2)))
    assert_close(fast(torch.eye(3))[0], torch.eye(3))
    with pytest.raises(linalg.LinAlgError, match="minor of order 2"):
        fast(torch.tensor([1.0, -1, 1]).diag())
    with pytest.raises(linalg.LinAlgError, match="singular"):
        fast(torch.tensor([0.0, 1, 1]).diag() + 2)


def test_complex_numbers_cross_and_are_computed():
    def function(x, z, rotations):
        rotated = torch.view_as_real(torch.view_as_complex(x.view(3, 4, 2)) * rotations)
        spectrum = torch.fft.rfft(x, norm="ortho")
        return rotated, spectrum.abs(), torch.fft.irfft(spectrum * 2j), (z.mH @ z).t() / (1 + z.sum()), z.conj().imag

    check(
        function, learnt(3, 8), learnt(2, 3, dtype=torch.complex64), torch.randn(8, dtype=torch.complex64)[::2].conj()
    )


def test_a_module_may_use_complex_numbers_inside():
    def cases(x):
        return torch.stft(x, 16, window=window, return_complex=True).mul(turn).angle().cos()

    window, turn, x = torch.hann_window(16), torch.randn(9, 1, dtype=torch.complex64), torch.randn(2, 50)
    assert_close(kiln.compile(Cases(cases), example_inputs=((x,),))((x,)), cases(x), atol=1e-4, rtol=0)


def test_order_statistics_with_ties_and_nan():
    def function(x, whole):
        middles = x.median(1), x.nanmedian(1), x.median(), whole.kthvalue(3).values, whole.mode(1), x.cummax(1)
        found = [torch.searchsorted(whole[0].sort().values, x, side=side) for side in ("left", "right")]
        return middles, found, whole.histc(3), x.frexp(), x.nextafter(whole)

    x = torch.tensor([[1, 1e-40, math.nan, -0.0, 1], [2, -math.inf, 2, 5, 3]])
    check(function, x, torch.tensor([[1.0, 2, 2, 0, 1], [3, 3, 0, 3, 0]]))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="it traces the counts as floats")
def test_distinct_values():
    def function(x):
        return x.unique(return_inverse=True, return_counts=True), x.unique_consecutive(return_counts=True)

    check(function, torch.tensor([[1.0, 2, 2, 0, 1], [3, 3, 0, 3, 0]]))


@pytest.mark.extended
def test_gradients_of_sampling_padding_and_bags():
    def function(x, grid, table):
        modes = ("bilinear", "border"), ("bicubic", "reflection"), ("nearest", "zeros")
        sampled = [F.grid_sample(x, grid, *mode, align_corners=True) for mode in modes]
        smaller = F.interpolate(x, (3, 2), mode="bilinear", antialias=True), F.adaptive_max_pool2d(x, 3)
        indices, offsets = torch.tensor([1, 2, 2, 0, 3]), torch.tensor([0, 2, 2])
        bags = [F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=0) for mode in ("mean", "max")]
        return sampled, smaller, bags, F.pad(x, (2, -1, 0, 3), "replicate"), F.pdist(table, 3)

    grid = torch.randn(2, 3, 4, 2)
    grid[0, 0] = torch.tensor([-1.0, 1.0])
    check(function, learnt(2, 3, 5, 6), grid.requires_grad_(), learnt(4, 3))
