import itertools
import random
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorkiln import DeviceError
from tensorkiln.dtypes import FLOAT32, INT64
from tensorkiln.errors import CompilerError
from tensorkiln.host.memory_plan import plan_arena
from tensorkiln.host.printer import format_program
from tensorkiln.host.program import ReadSize
from tensorkiln.kernel import Buffer
from tensorkiln.runtime import context
from tensorkiln.runtime.hooks import Hook, Instruments
from tensorkiln.sizes import Symbol
from tests.host.handmade import chain, elementwise, launch, like, model, program, size, tensor


@pytest.mark.parametrize("seed", range(20))
def test_the_plan_keeps_live_buffers_apart_at_any_sizes(seed):
    rng = random.Random(seed)
    starts = [rng.randrange(30) for _ in range(40)]
    lifetimes = {Buffer("", FLOAT32, rng.randrange(500)): (start, start + rng.randrange(8)) for start in starts}
    places, spans = plan_arena(lifetimes), {}
    for place in places:
        bottom = max((spans[other][1] for other in place.below), default=0)
        spans[place] = bottom, bottom + rng.choice([1, 64, 10_000])
    for a, b in itertools.combinations(places, 2):
        if a.first <= b.last and b.first <= a.last:
            assert spans[a][1] <= spans[b][0]


def test_the_plan_prefers_memory_that_was_just_used():
    cold, warm, bridge, new = (Buffer(name, FLOAT32, 64) for name in ("cold", "warm", "bridge", "new"))
    places = {place.buffer: place for place in plan_arena({cold: (0, 1), warm: (1, 8), bridge: (1, 9), new: (9, 10)})}
    assert places[new].offset == places[warm].offset > places[cold].offset


@pytest.mark.usefixtures("either_mode")
@pytest.mark.parametrize("seed", range(3))
def test_random_programs_with_segments(seed):
    rng = random.Random(seed)
    x, zero = tensor("x", size("n")), tensor("zero", dtype=INT64)
    values, steps = {x: np.arange(777, dtype=np.float32)}, []
    for number in range(40):
        a, b = rng.choices(list(values)[-7:], k=2)
        result = like(f"t{number}", x)
        values[result] = values[a] * np.float32(0.5) - values[b]
        steps.append(elementwise(lambda p, q: p * 0.5 - q, result, a, b))
        if rng.random() < 0.2:
            steps.append(ReadSize(Symbol("unused"), zero.buffer))
    outputs = rng.sample(list(values)[1:], 4)
    mix = model([x, zero], outputs, steps)
    for length in (5, 777, 0, 101):
        for actual, output in zip(mix(values[x][:length], 0), outputs, strict=True):
            assert_array_equal(actual, values[output][:length])


@pytest.mark.usefixtures("plain")
def test_memory_is_what_the_largest_call_needed():
    add, once = model(*chain(10)), model(*chain(10))
    lengths = np.random.default_rng(0).integers(0, 20_000, 1000)
    for length in lengths:
        add(np.zeros(length, np.float32))
    once(np.zeros(lengths.max(), np.float32))
    assert once.specializer.executable.runner.nbytes < 2.1 * 4 * lengths.max()
    # What is reserved beyond that is never touched.
    assert add.specializer.executable.runner.nbytes <= 1.5 * once.specializer.executable.runner.nbytes


@pytest.mark.usefixtures("plain")
def test_memory_goes_with_the_model():
    add = model(*chain())
    add([1])
    (block,) = map(weakref.ref, add.specializer.executable.runner.idle_contexts[0].blocks.values())
    del add
    assert block() is None


@pytest.mark.usefixtures("either_mode")
def test_buffers_and_large_outputs_are_aligned():
    addresses = []

    class Look(Hook):
        def after(self, dispatch):
            addresses.extend(array.ctypes.data for _, array in dispatch.writes())

    model(*chain(4)).specializer.run({"x": np.zeros(10_001, np.float32)}, instruments=Instruments([Look()]))
    assert [address % 64 for address in addresses] == [0] * 4


def cube(is_output):
    x = tensor("x", size("a"), size("b"), size("c"), 0)
    big, y = tensor("big", *x.shape[:3]), tensor("y", 0)
    return model([x], [big if is_output else y], [launch("nothing", lambda k, *_: None, [], [big, y])])


@pytest.mark.usefixtures("either_mode")
@pytest.mark.parametrize("is_output", [False, True])
def test_says_how_much_memory_was_needed(is_output):
    expand = cube(is_output)
    with pytest.raises(DeviceError, match=r"needs 4 PB \(4,000,000,000,000,\d+ bytes\)") as caught:
        expand(np.empty((10**5, 10**5, 10**5, 0), np.float32))
    assert isinstance(caught.value, MemoryError)
    assert "Input 'x' has shape (100000, 100000, 100000, 0)" in str(caught.value)
    with pytest.raises(DeviceError, match=r"about 4e\+18 bytes"):
        expand(np.empty((10**6, 10**6, 10**6, 0), np.float32))
    with pytest.raises(DeviceError, match="needs 256 TB"):
        expand(np.empty((40_000, 40_000, 40_000, 0), np.float32))
    expand(np.empty((2, 2, 2, 0), np.float32))


@pytest.mark.usefixtures("plain")
def test_a_product_that_wraps_to_zero_is_caught():
    x = tensor("x", size("n"))
    y = tensor("y", *x.shape * 4)
    with pytest.raises(DeviceError, match=r"about 7.38e\+19 bytes"):
        model([x], [y], [launch("nothing", lambda k, _: None, [], [y])])(np.zeros(1 << 16, np.float32))


@pytest.mark.usefixtures("plain")
def test_runs_again_after_memory_was_refused(monkeypatch):
    add, x = model(*chain()), np.zeros(1000, np.float32)
    add(x[:10])

    def refuse(nbytes):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(context, "fresh_pages", refuse)
        with pytest.raises(DeviceError, match=r"needs 8.06 kB"):
            add(x)
    assert_array_equal(add(x), x + 3)


@pytest.mark.parametrize(
    ("where", "offset", "message"),
    [
        ("middle", 5, "past the end of 'middle'"),
        ("middle", -1, "before the start of 'middle'"),
        ("y", 5, "past the end of 'y'"),
        ("scratch", 16, "past the end of its scratch"),
        ("x", 0, "wrote to the input 'x'"),
    ],
)
def test_guards_catch_a_stray_write(where, offset, message, monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEBUG", "1")
    x, middle, y = (tensor(name, 5) for name in ("x", "middle", "y"))

    def stray(k, *pointers):
        dict(zip(("x", "middle", "y"), pointers, strict=True), scratch=k.scratch(FLOAT32, 16))[where][offset] = 1

    with pytest.raises(CompilerError, match=message):
        model([x], [y], [launch("stray", stray, [x], [middle, y])])([0] * 5)


def test_poison_shows_what_nothing_wrote(monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEBUG", "1")
    x, middle, y = (tensor(name, 4) for name in ("x", "middle", "y"))

    def careless(k, source, unwritten, out):
        out[0], out[1], out[2] = source[4], unwritten[0], k.scratch(FLOAT32, 1)[0]

    assert np.isnan(model([x], [y], [launch("careless", careless, [x], [middle, y])])([0] * 4)).all()


def test_prints_the_memory_plan():
    text = format_program(program(*chain(4)))
    assert "1: %2 float32[n] = map(%1)  # map" in text
    assert "arena: 512 bytes, for buffers of 768, if n = 64" in text
    assert "%3 at 0: 4*n bytes, from 2 to 3" in text
