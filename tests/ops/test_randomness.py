import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tensorkiln
from tensorkiln import ort
from tensorkiln.ops.special.random import threefry
from tensorkiln.ort import environment
from tests.frontends.onnx.spelling import parse
from tests.ops.single_node import Fed, Single, floats, normal, whole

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
    np.testing.assert_allclose(draw.interpreted()[0], numbers, rtol=0, atol=2e-5 * np.abs(numbers).max(), strict=True)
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


SEEDED = {
    "RandomNormal": "RandomNormal <shape = [1, 64], seed = 1.0> ()",
    "RandomUniformLike": "RandomUniformLike <seed = 1.0> (x)",
    "Bernoulli": "Bernoulli <seed = 1.0> (x)",
    "Multinomial": "Multinomial <sample_size = 64, seed = 1.0> (x)",
    "Dropout": "Dropout <seed = 1> (x, ratio, training)",
}
HALF_TYPES = np.full((1, 64), 0.5, np.float32)
NOISE = "(float[n] x) => (float[n] y) { y = RandomUniformLike <seed = 1.0> (x) }"
ZEROS = np.zeros(4, np.float32)


def draws(model, count):
    return [model(ZEROS).tolist() for _ in range(count)]


@pytest.fixture
def sequence():
    """What the first calls of `NOISE` give."""
    return draws(tensorkiln.compile(parse(NOISE)), 200)


@pytest.mark.on_opencl_too
@pytest.mark.parametrize("op_type", SEEDED)
def test_a_seed_gives_a_repeatable_sequence_over_calls_and_iterations(op_type):
    proto = parse(
        f"""(float[1, 64] x, int64 count) => (float[N, 1, 64] y) {{
            y = Loop (count, "") <body = body (int64 i, bool go) => (bool more, float[1, 64] drawn) {{
                more = Identity (go)
                drawn = {SEEDED[op_type]}
            }}>
        }}""",
        ratio=np.float32(0.5),
        training=True,
    )
    first, second = (
        np.vstack([model(HALF_TYPES, 3) for _ in range(3)]) for model in map(tensorkiln.compile, [proto] * 2)
    )
    np.testing.assert_array_equal(first, second)
    assert len(np.unique(first, axis=0)) == 9


def test_each_item_of_a_sequence_draws_other_numbers():
    model = tensorkiln.compile(
        parse("""(float[4] x) => (float[8] y) {
            items = SequenceConstruct (x, x)
            noises = SequenceMap (items) <body = body (float[4] item) => (float[4] noise) {
                noise = RandomUniformLike <seed = 1.0> (item)
            }>
            y = ConcatFromSequence <axis = 0> (noises)
        }""")
    )
    assert len(set(model(ZEROS))) == 8


@pytest.mark.on_opencl_too
def test_threads_share_one_sequence(sequence):
    model = tensorkiln.compile(parse(NOISE))
    with ThreadPoolExecutor(4) as pool:
        drawn = [row for rows in pool.map(draws, [model] * 4, [50] * 4) for row in rows]
    assert sorted(drawn) == sorted(sequence)


@pytest.mark.on_opencl_too
def test_streams_share_the_sequence_and_a_failed_call_leaves_it(sequence):
    model = tensorkiln.compile(
        parse("""(float[n] x, int64[1] at, float[1] old) => (float[n] y, float[1] new) {
            y = RandomUniformLike <seed = 1.0> (x)
            new = Gather (old, at)
        }""")
    )
    one, other, feeds = model.stream({"old": "new"}), model.stream({"old": "new"}), {"x": ZEROS, "at": [0]}
    drawn = [one.run(feeds), other.run(feeds)]
    with pytest.raises(tensorkiln.InputError):
        one.run(feeds | {"at": [5]})
    drawn += [model.run(feeds | {"old": [0]}), one.run(feeds)]
    assert [results["y"].tolist() for results in drawn] == sequence[:4]


def test_variants_go_on_with_the_sequence(sequence):
    model = tensorkiln.compile(
        parse(
            """(float[n] x, int64[1] axes, float[1] scale) => (float[n] y, float[a, b] z) {
                noise = RandomUniformLike <seed = 1.0> (x)
                y = Mul (noise, scale)
                z = Unsqueeze (x, axes)
            }""",
            scale=floats(1),
        )
    )
    calls = [{"axes": [0]}, {"axes": [1]}, {"axes": [0], "scale": [1]}, {"axes": [0]}]
    assert [model.run({"x": ZEROS} | feeds)["y"].tolist() for feeds in calls] == sequence[:4]


def test_a_pickle_goes_on_with_the_sequence_and_a_file_starts_it(sequence, tmp_path):
    model = tensorkiln.compile(parse(NOISE))
    assert draws(model, 1) + draws(copy.deepcopy(model), 1) == sequence[:2]
    model.trace({"x": ZEROS})
    model.save(tmp_path / "noise.kiln")
    assert draws(pickle.loads(pickle.dumps(model)), 2) == draws(model, 2) == sequence[2:4]
    assert draws(tensorkiln.load(tmp_path / "noise.kiln"), 2) == sequence[:2]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_child_of_fork_goes_on_with_the_sequence_and_takes_new_entropy():
    graph = (
        "() => (float[4] y, float[4] z) { y = RandomUniform <shape = [4], seed = 1.0> () z = RandomUniformLike (y) }"
    )
    model, context = tensorkiln.compile(parse(graph), device="cpu"), multiprocessing.get_context("fork")
    model()
    results = context.SimpleQueue()
    (child := context.Process(target=lambda: results.put(model()))).start()
    child.join(60)
    assert child.exitcode == 0
    (seeded, unseeded), (own_seeded, own_unseeded) = results.get(), model()
    assert (seeded == own_seeded).all()
    assert (unseeded != own_unseeded).any()


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_set_seed_decides_the_nodes_without_a_seed(device, monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEVICE", device)
    monkeypatch.setattr(environment, "_seed", None)
    graph = "() => (float[4] y, float[4] z) { y = RandomNormal <shape = [4]> () z = RandomNormal <shape = [4]> () }"

    def rows_after(seed):
        ort.set_seed(seed)
        session = ort.InferenceSession(parse(graph).SerializeToString())
        return np.vstack([session.run(None, {}) for _ in range(3)])

    first, other, again = map(rows_after, [1, 2, 1])
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([*first, *other], axis=0)) == 12
