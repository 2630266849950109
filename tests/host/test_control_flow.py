import _thread
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorkiln import InputError
from tensorkiln.dtypes import BOOL, INT64
from tensorkiln.host.printer import format_program
from tensorkiln.host.program import Carried, If, Loop, Merged, ReadSize, Stacked
from tensorkiln.kernel import where
from tensorkiln.runtime.hooks import Instruments
from tensorkiln.sizes import Symbol, equals, less
from tests.host.handmade import elementwise, launch, like, model, program, size, tensor

pytestmark = pytest.mark.usefixtures("either_mode")


def loop(limit, body, carried=(), stacked=(), condition=1, iteration=None, turns=None):
    symbols = iteration or Symbol("turn", below=2**62), turns or Symbol("turns")
    return Loop(limit, condition, *symbols, body, list(carried), list(stacked), ("loop",))


def carry(*tensors):
    return Carried(*(each.buffer for each in tensors))


def scalar_input(name, **bounds):
    given, symbol = tensor(name, dtype=INT64), Symbol(name, **bounds)
    return given, symbol.size, ReadSize(symbol, given.buffer)


def fill(result, number):
    def body(k, out):
        for index in k.loop(result.buffer.count):
            out[index] = number

    return launch("fill", body, [], [result])


def test_an_output_whose_size_depends_on_data():
    x, count, found = tensor("x", size("n")), tensor("count", dtype=INT64), Symbol("found")
    doubled, positives = like("doubled", x), tensor("positives", found.size)

    def count_positives(k, source, out):
        total = k.variable(0)
        for index in k.loop(x.shape[0]):
            total.set(total.get() + (source[index] > 0).to(INT64))
        out[0] = total.get()

    def gather_positives(k, source, out):
        total = k.variable(0)
        for index in k.loop(x.shape[0]):
            with k.when(source[index] > 0):
                out[k.size(total.get())] = source[index]
                total.set(total.get() + 1)

    steps = [
        elementwise(lambda a: a * 2, doubled, x),
        launch("count", count_positives, [doubled], [count]),
        ReadSize(found, count.buffer),
        launch("gather", gather_positives, [doubled], [positives]),
    ]
    compress = model([x], [positives], steps)
    for values in ([1, -1, 2], [-1, -1, 3], [-1, -1, -1], [], [5] * 1000):
        assert_array_equal(compress(values), [2 * value for value in values if value > 0])


def test_a_size_beyond_its_symbols_bounds_is_refused():
    given, n, read = scalar_input("n", below=100)
    y = tensor("y", n)
    ones = model([given], [y], [read, fill(y, 1)])
    assert ones(99).shape == (99,)
    for bad in (-1, 100):
        with pytest.raises(InputError, match=f"needs 'n' to lie from 0 to 99, but it is {bad}"):
            ones(bad)


def test_branches_of_different_sizes_hand_on_inputs_weights_and_their_own():
    x, flags, flag = tensor("x", size("n")), tensor("flags", 2, dtype=BOOL), Symbol("flag", below=2)
    weight, negated, length, other_length = tensor("w", 2), like("negated", x), Symbol("length"), Symbol("other")
    merged, other, y = tensor("merged", length.size), tensor("other", other_length.size), tensor("y", length.size)
    results = [
        Merged(negated.buffer, weight.buffer, merged.buffer),
        Merged(x.shape[0], 2, length),
        Merged(negated.buffer, x.buffer, other.buffer),
        Merged(x.shape[0], x.shape[0], other_length),
    ]
    steps = [
        ReadSize(flag, flags.buffer, position=1),
        If(flag.size, [elementwise(lambda a: -a, negated, x)], [], results),
        elementwise(lambda a: a + 1, y, merged),
    ]
    choose = model([x, flags], [y, other], steps, [(weight, [7, 8])])
    values = np.array([1, 2, 3], np.float32)
    for _ in range(2):
        assert [each.tolist() for each in choose(values, [False, True])] == [[0, -1, -2], [-1, -2, -3]]
        first, second = choose(values, [True, False])
        assert (first.tolist(), second.tolist()) == ([8, 9], [1, 2, 3])
        assert not np.shares_memory(second, values)
    choose.specializer.executable.artifact.check_weights()


def test_an_empty_buffer_needs_no_writer():
    x, length = tensor("x", size("n")), Symbol("length")
    nothing, y, also_nothing = tensor("nothing", 0), tensor("y", length.size), tensor("z", 0, 2)
    results = [Merged(nothing.buffer, x.buffer, y.buffer), Merged(0, x.shape[0], length)]
    long_only = model([x], [y, also_nothing], [If(less(x.shape[0], 2), [], [], results)])
    assert [each.shape for each in (*long_only([1]), *long_only([1, 2]))] == [(0,), (0, 2), (2,), (0, 2)]


def test_both_branches_may_write_one_buffer():
    x = tensor("x", size("n"))
    inner, y = like("inner", x), like("y", x)
    branch = If(less(x.shape[0], 3), [fill(inner, 1)], [fill(inner, 2)], [])
    choose = model([x], [y], [branch, elementwise(lambda a, b: a + b, y, x, inner)])
    assert (choose([1, 2]).tolist(), choose([1, 2, 3]).tolist()) == ([2, 3], [3, 4, 5])


def fibonacci():
    given, limit, read = scalar_input("limit", lowest=-(2**63), below=2**63)
    x = tensor("x", size("n"))
    a, b, total, last_a, last_b = (like(name, x) for name in ("a", "b", "total", "last_a", "last_b"))
    turns = Symbol("turns")
    history = tensor("history", turns.size, *x.shape)
    carried = [carry(x, a, b, last_a), carry(x, b, total, last_b)]
    body = [elementwise(lambda p, q: (p + q) - where(p + q > 1000, p * 0 + 1000, 0), total, a, b)]
    steps = [read, loop(limit, body, carried, [Stacked(a.buffer, history.buffer)], turns=turns)]
    return [given, x], [last_a, history], steps


@pytest.mark.parametrize("limit", [-1, 0, 1, 2, 300])
def test_carried_tensors_change_at_once_and_are_stacked(limit):
    x = np.arange(130, dtype=np.float32)
    a, b, history = x, x, []
    for _ in range(limit):
        history.append(a)
        a, b = b, np.where(a + b > 1000, a + b - 1000, a + b)
    last, stacked = model(*fibonacci())(limit, x)
    assert_array_equal(last, a)
    assert_array_equal(stacked, np.reshape(history, (-1, 130)))


def growing():
    """Appends the turn's number to a vector until its last element reaches a bound."""
    x, bound = tensor("x", size("n")), tensor("bound")
    length, final_length, goes, read, turn = (
        Symbol("length"),
        Symbol("final"),
        Symbol("goes"),
        Symbol("read"),
        Symbol("i"),
    )
    current, following, final = tensor("c", length.size), tensor("f", length.size + 1), tensor("y", final_length.size)
    flag = tensor("flag", dtype=BOOL)

    def append(k, old, limit, new, go_on):
        for index in k.loop(length.size):
            new[index] = old[index]
        new[length.size] = turn.size
        go_on[0] = limit[0] > turn.size

    body = [launch("append", append, [current, bound], [following, flag]), ReadSize(read, flag.buffer)]
    carried = [
        carry(x, current, following, final),
        Carried(x.shape[0], length, length.size + 1, final_length),
        Carried(1, goes, read.size, Symbol("ended")),
    ]
    return [x, bound], [final], [loop(None, body, carried, condition=goes.size, iteration=turn)]


def test_a_carried_tensor_grows_until_the_body_says_stop():
    grow = model(*growing())
    assert grow([], 0).tolist() == [0]
    assert grow([9, 9], 1500).tolist() == [9, 9, *range(1501)]
    assert grow.specializer.executable.runner.nbytes < 40_000


def test_loops_and_branches_nest_and_memory_stays_flat():
    given, limit, read = scalar_input("limit")
    x, turn = tensor("x", size("n")), Symbol("turn")
    outer, inner, spare, added, merged, inner_final, y = (like(name, x) for name in "abcdefy")
    add = [elementwise(lambda a: a + 3, spare, inner), elementwise(lambda a: a - 2, added, spare)]
    branch = If(equals(turn.size % 2, 0), add, [], [Merged(added.buffer, inner.buffer, merged.buffer)])
    inner_loop = loop(3, [branch], [carry(outer, inner, merged, inner_final)])
    count = model([given, x], [y], [read, loop(limit, [inner_loop], [carry(x, outer, inner_final, y)], iteration=turn)])
    zeros = np.zeros(1000, np.float32)
    assert_array_equal(count(4, zeros), zeros + 6)
    held = count.specializer.executable.runner.nbytes
    assert_array_equal(count(501, zeros), zeros + 753)
    assert count.specializer.executable.runner.nbytes == held


def test_each_turn_may_write_its_part_of_an_outer_buffer():
    x, turn = tensor("x", size("n")), Symbol("turn")
    y = like("y", x)

    def one(k, source, out):
        out[turn.size] = source[turn.size] * turn.size

    scale = model([x], [y], [loop(x.shape[0], [launch("one", one, [x], [y])], iteration=turn)])
    assert scale([5, 5, 5]).tolist() == [0, 5, 10]


def test_stacked_sizes_come_from_the_body_and_must_not_change():
    given, limit, read = scalar_input("limit")
    turn, turns, width = Symbol("turn"), Symbol("turns"), Symbol("width")
    row, rows = tensor("row", 2 + turn.size // 3), tensor("rows", turns.size, width.size)
    stacked = Stacked(row.buffer, rows.buffer, ((row.shape[0], width),))
    stack = model([given], [rows], [read, loop(limit, [fill(row, 4)], [], [stacked], iteration=turn, turns=turns)])
    with pytest.raises(InputError, match=r"Node 'loop' stacks .* changed from 2 to 3 in iteration 3"):
        stack(5)
    assert stack(0).shape == (0, 0)
    assert stack(3).tolist() == [[4, 4]] * 3


def test_ctrl_c_or_a_cancellation_stops_an_endless_loop():
    given, forever, read = scalar_input("forever")
    turn, y = Symbol("turn", below=2**62), tensor("y", 1)
    spin = model([given], [y], [read, loop(None, [], condition=forever, iteration=turn), fill(y, 1)])
    assert spin(0) == 1
    threading.Timer(0.05, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        spin(1)

    def cancel():
        raise TimeoutError

    with pytest.raises(TimeoutError):
        spin.specializer.run({"forever": 1}, instruments=Instruments(cancel=cancel))
    assert spin(0) == 1


def test_prints_loops():
    text = format_program(program(*fibonacci()))
    assert "turns = loop turn below limit:  # loop\n    hold" in text
    assert "append %" in text
