"""Each family of cases is one module, compiled once and compared with eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close

import tensorkiln as kiln
from tensorkiln.frontends.torch.decompositions import decompositions
from tensorkiln.frontends.torch.registry import absent, complex_converters, converters, overload_named

aten = torch.ops.aten


class Cases(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, inputs):
        return self.cases(*inputs)


def check(cases, *inputs, others=(), dynamic=None):
    model = kiln.compile(Cases(cases), example_inputs=(inputs,), dynamic_shapes=dynamic and (dynamic,), cache=False)
    for each in (inputs, *others):
        assert_close(model(each), cases(*each), atol=2e-5, rtol=2e-5, equal_nan=True)


def test_core_aten_is_covered():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    core = [overload for overload in map(overload_named, names) if torch.Tag.core in overload.tags]
    is_composite = {overload for overload in core if overload._can_decompose()}
    missing = set(core) - converters().keys() - complex_converters().keys() - decompositions().keys() - is_composite
    # Tracing leaves no operator that writes to an argument, and answers questions about sizes itself.
    missing = {str(each) for each in missing if not each._schema.is_mutable and "sym_" not in each.name()}
    assert len(core) > 150
    assert missing == set()


def test_every_converter_names_an_operator():
    assert complex_converters()
    assert absent <= {"cholesky"}, "only PyTorch 2.14 has dropped one"


def test_arithmetic_at_special_values():
    def cases(a, b):
        unary = "abs ceil round trunc sign signbit isnan isinf reciprocal rsqrt log2 log10 exp2 relu logical_not"
        binary = "atan2 copysign fmax fmin maximum remainder fmod floor_divide pow ge ne logical_xor"
        return {
            **{name: getattr(torch, name)(a) for name in unary.split()},
            **{name: getattr(torch, name)(a, b) for name in binary.split()},
            "truncated": torch.div(a, b, rounding_mode="trunc"),
            "root": a**0.5,
            "clamp": a.clamp(b, b + 1),
            "activations": F.elu(a, 2) + F.leaky_relu(a, 0.3) + F.hardswish(a) + F.softplus(a) + F.relu6(a),
        }

    values = torch.tensor([0.0, -0.0, 1.0, -2.5, 0.5, 7.0, math.inf, -math.inf, math.nan])
    check(cases, values[:, None].clone(), values)


def test_types_are_promoted():
    def cases(whole, flags, small, half):
        return {
            "quotients": (whole / 2, whole // -2, whole % -3, torch.div(whole, 2, rounding_mode="trunc")),
            "mixed": (whole * 0.5, whole > 0.5, small + whole, small - 200, small * 300, 2**small, whole.sqrt()),
            "bools": (flags + flags, flags * whole, flags > ~flags, flags.sum(), flags.cumsum(0), flags.max(0)),
            "bits": (whole & 6, whole ^ small, ~whole, whole << 2, whole >> 1, half.view(torch.int16)),
            "halves": (half * 1e-8, half + torch.tensor(1.0), half.sum(), half.to(torch.bfloat16), half.long()),
            "chosen": (torch.where(flags, whole, 0.5), torch.cat([small, whole]), whole.add(small, alpha=3)),
            "made": (torch.arange(9, 0, -2), torch.arange(0, 1, 0.25), torch.full_like(small, 7), torch.eye(2)),
        }

    whole, small = torch.tensor([-7, 0, 1, 9]), torch.tensor([0, 3, 5, 7], dtype=torch.uint8)
    check(cases, whole, whole > 0, small, torch.tensor([6e4, -1.5, 0, 2], dtype=torch.float16))


def test_views_and_margins():
    def cases(x):
        written = x.clone()
        written[:, 1::2, -1] = 5
        written.diagonal(1, 1, 2).mul_(2)
        written.as_strided([2, 2], [7, 3], 1).neg_()
        return {
            "views": (x[1, -3:, ::2], x[:, 9:], x.flip(0, 2), x.diagonal(-1, 2, 0), x.unfold(2, 3, 2), x.mT),
            "strided": x.permute(2, 0, 1).as_strided([3, 4], [2, 5], 3),
            "copies": (
                x.repeat(2, 1, 2, 1),
                x.roll(2, 1),
                x.tril(),
                x.split([1, 3], 1),
                F.pixel_shuffle(x[:1].mT[0, :4, :, None], 2),
            ),
            "pads": [F.pad(x, (2, -1, 1, 3), mode) for mode in ("constant", "reflect", "replicate")],
            "written": written,
        }

    check(cases, torch.randn(3, 4, 5))


def test_reductions():
    def cases(x):
        return {
            "plain": (
                x.sum(),
                x.prod(1),
                x.mean((0, 2), True),
                x.amin(-1),
                x.var(1),
                x.std(correction=0),
                x[0, 0, 0].sum(0),
            ),
            "norms": [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, math.inf)],
            "places": (x.argmax(), x.argmin(1, True), tuple(x.max(1)), (x > 1).any(1), (x > -2).all()),
            "orders": (tuple(x.sort(1, True)), tuple(x.topk(2, largest=False)), x.cumsum(1), x.cumprod(0)),
            "softmax": (x.softmax(0), x.log_softmax(-1), x.logsumexp(1)),
            "distances": (torch.cdist(x, x[:, :2], 1), torch.pdist(x[0])),
        }

    check(cases, torch.randn(3, 4, 5))


def test_indexing():
    def cases(x, i):
        places, mask = i[:, None, None].expand(3, 2, 5), x > 0
        reductions = ("sum", "prod", "mean", "amax")
        return {
            "read": (x[i], x[:, i, -i], x[i[:, None], :, i], x.index_select(2, i), x.gather(1, places)),
            "masks": (
                x[mask],
                x[:, mask[0]],
                mask.nonzero(),
                x.masked_scatter(mask, x * 2),
                x.index_put((mask,), x[0, 0, 0]),
            ),
            "written": (x.index_put((i, i), x[0, 0], True), x.scatter(0, places, 2.0), x.index_add(1, i, x[:, :3])),
            "found": (x.masked_select(mask[0]), x.repeat_interleave(i, 0), torch.bucketize(x, torch.arange(3))),
            "reduced": [x.scatter_reduce(0, places, x * 2, name, include_self=False) for name in reductions],
            "bags": [F.embedding_bag(i, x[0], torch.tensor([0, 0, 1]), mode=mode) for mode in ("sum", "mean", "max")],
        }

    check(cases, torch.randn(3, 4, 5), torch.tensor([2, 0, 2]))


def test_windows_and_their_gradients():
    def cases(x, w, b):
        y, (pooled, places) = (
            F.conv2d(x, w, b, 2, 1, (1, 2), 2),
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        )
        spread = F.conv_transpose2d(x, w, None, 2, 1, 1)
        return {
            "convolutions": (y, spread, F.conv1d(x[0], w[0, :, None].expand(2, 7, 3, 3)[..., 0], padding="same")),
            "pools": (
                pooled,
                places,
                F.avg_pool2d(x[0], 2, ceil_mode=True),
                F.avg_pool3d(x, 2, 1, 1, divisor_override=3),
            ),
            "adaptive": (F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (3, 2))),
            "of convolutions": (
                aten.convolution_backward(y, x, w, [4], [2, 2], [1, 1], [1, 2], False, [0, 0], 2, [True] * 3),
                aten.convolution_backward(spread, x, w, [2], [2, 2], [1, 1], [1, 1], True, [1, 1], 1, [True] * 3),
            ),
            "of pools": (
                aten.max_pool2d_with_indices_backward(pooled, x, [3, 3], [2, 2], [1, 1], [1, 1], True, places),
                aten.avg_pool2d_backward(pooled, x, [3, 3], [2, 2], [1, 1], True, False, None),
                aten._adaptive_avg_pool2d_backward(pooled, x),
            ),
        }

    check(cases, torch.randn(2, 4, 7, 8), torch.randn(4, 2, 3, 3) / 9, torch.randn(4) / 9)


@pytest.mark.parametrize("size", [(6, 8), (7, 9)], ids=["equal bins", "overlapping bins"])
def test_an_infinite_gradient_stays_in_its_bin(size):
    x, gradient = torch.randn(2, 3, *size), torch.randn(2, 3, 3, 4)
    gradient[0, 1, 2, 0], gradient[1, 0, 1, 3] = torch.inf, torch.nan
    backward = aten._adaptive_avg_pool2d_backward
    compiled = torch.compile(lambda g, x: backward(g, x) * 1, backend="tensorkiln", fullgraph=True)
    torch.testing.assert_close(compiled(gradient, x), backward(gradient, x), equal_nan=True)


def test_resizing():
    def cases(x, grid):
        modes = ("nearest", "nearest-exact", "bilinear", "bicubic")
        return {
            "sizes": [F.interpolate(x, (15, 4), mode=mode) for mode in modes],
            "scales": [F.interpolate(x, scale_factor=(2, 0.7), mode=mode) for mode in modes[:3]],
            "corners": F.interpolate(x, (9, 1), mode="bilinear", align_corners=True),
            "antialiased": F.interpolate(x, (2, 4), mode="bicubic", antialias=True),
            "grid": F.grid_sample(x, grid, padding_mode="reflection", align_corners=False),
        }

    check(cases, torch.randn(1, 2, 6, 10), torch.randn(1, 3, 4, 2))


def test_layers_at_sizes_that_vary():
    def cases(x, w):
        attend, mask, shared = F.scaled_dot_product_attention, x[:, :1, :, :1] > 0, x[:, :2]
        return {
            "norms": (F.layer_norm(x, [8], w[0]), F.rms_norm(x, [8]), F.group_norm(x, 2, w[0, :4], w[1, :4])),
            "batch": (F.batch_norm(x, w[0, :4], w[1, :4].exp()), F.instance_norm(x)),
            "products": (F.linear(x, w, w[0]), torch.addmm(w, w, w, beta=0.5, alpha=2)),
            "attention": (attend(x, x, x, mask), attend(x, shared, shared, is_causal=True, scale=0.3, enable_gqa=True)),
            "sizes": (F.interpolate(x, scale_factor=2), x[:, :, -1], torch.arange(x.shape[2]) / x.shape[0] ** 0.5),
        }

    w, dynamic = torch.randn(8, 8), ({0: Dim.AUTO, 2: Dim.AUTO}, None)
    check(cases, torch.randn(2, 4, 5, 8), w, others=[(torch.randn(1, 4, 19, 8), w)], dynamic=dynamic)


def test_random_numbers():
    def cases(x):
        return torch.rand_like(x), torch.randn(x.shape), F.dropout(x, 0.25), torch.randperm(50)

    model = kiln.compile(Cases(cases), example_inputs=((torch.ones(10_000),),))
    uniform, normal, dropped, order = model((torch.ones(10_000),))
    assert [uniform.mean(), normal.std(), dropped.mean()] == pytest.approx([0.5, 1, 1], abs=0.04)
    assert sorted(order.tolist()) == list(range(50)) != order.tolist()


def test_linspace_cuts_its_ends_for_integers():
    def cases(start, end):
        kinds = torch.int64, torch.int32, torch.float32
        ends = (start, end), (start, 9.5), (-3.7, end), (4.3, -2.6)
        return [torch.linspace(*pair, count, dtype=kind) for pair in ends for count in (0, 1, 5, 50) for kind in kinds]

    check(cases, torch.tensor(-2.5), torch.tensor(4.3), others=[(torch.tensor(1.0), torch.tensor(50.0))])


def test_attention_with_dropout_keeps_its_share_of_the_weights():
    def attend(queries, values, share=0.25):
        return F.scaled_dot_product_attention(queries, queries, values, dropout_p=share, is_causal=True)

    inputs = torch.randn(50, 2, 40, 8), torch.eye(40).repeat(50, 2, 1, 1)
    dropped, whole = kiln.compile(Cases(attend), example_inputs=(inputs,), cache=False)(inputs), attend(*inputs, 0)
    assert_close(dropped * 0.75, whole * (dropped != 0))
    assert dropped.count_nonzero() / whole.count_nonzero() == pytest.approx(0.75, abs=0.01)
