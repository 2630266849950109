import numpy as np
import onnx
import pytest

import tensorkiln
from tensorkiln.ops.randomness import threefry
from tests.operators.single_node import Fed, Single, floats, normal, whole

COUNT = 100_000
#: Five standard errors of the mean of that many numbers of unit variance.
MARGIN = 5 / COUNT**0.5


def test_the_generator_gives_its_published_answers():
    key, counter = np.array([[[0x13198A2E], [0x03707344]], [[0x243F6A88], [0x85A308D3]]], np.uint32)
    assert [word.item() for word in threefry(key, counter)] == [0xC4923A9C, 0x483DF7A0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("op_type", "attributes", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomUniformLike", {"low": -1.0, "high": 5.0}, 2, 3**0.5),
    ],
)
def test_seeded_numbers(op_type, attributes, mean, deviation, dtype):
    draw = Single(op_type, Fed(np.zeros((COUNT // 125, 125), dtype)), seed=7.0, **attributes)
    (numbers,) = draw()
    draw.check(expected=[numbers])
    standard = (numbers.ravel() - mean) / deviation
    assert max(abs(standard.mean()), abs(standard.std() - 1), abs((standard[1:] * standard[:-1]).mean())) < MARGIN


def test_numbers_without_a_seed_differ_between_nodes_turns_and_runs():
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 22]>
        draws (int64 turns) => (float[4] a, float[4] b, float[N, 4] c) {
            a = RandomUniform <shape = [4]> ()
            b = RandomUniform <shape = [4]> ()
            c = Loop (turns, "") <body = turn (int64 i, bool go) => (bool more, float[4] drawn) {
                more = Identity (go)
                drawn = RandomUniform <shape = [4]> ()
            }>
        }""")
    models = [tensorkiln.compile(proto, cache=False) for _ in range(2)]
    rows = np.vstack([result for model in models * 2 for result in model.run({"turns": np.array(3)}).values()])
    assert len(np.unique(rows, axis=0)) == 20


def test_bernoulli():
    (drawn,) = Single("Bernoulli", Fed(np.tile(floats(0, 0.3, 1), (COUNT, 1))), seed=1.0)()
    assert not drawn[:, 0].any()
    assert drawn[:, 2].all()
    assert abs(drawn[:, 1].mean() - 0.3) < MARGIN / 2


def test_multinomial():
    logits = floats([-np.inf, 100, 100 + np.log(3), -np.inf])
    (drawn,) = Single("Multinomial", Fed(logits), sample_size=COUNT, seed=1.0)()
    assert set(np.unique(drawn)) == {1, 2}
    assert abs((drawn == 2).mean() - 0.75) < MARGIN / 2


def test_dropout():
    x = normal(COUNT)
    dropout = Single("Dropout", Fed(x), whole(np.float32(0.75)), whole(True), outputs=2, seed=3)
    result, mask = dropout()
    np.testing.assert_array_equal(result, x * mask * 4)
    assert abs(mask.mean() - 0.25) < MARGIN / 2
    dropout.check(x, np.float32(0.75), False, expected=[x, np.ones(COUNT, bool)])
