"""Control flow and memory in the kernel language."""

import operator

import numpy as np
import pytest

from tensorkiln.dtypes import FLOAT32, INT32, INT64, DType
from tensorkiln.kernel import ADDRESS, INDEX, Builder, Opcode, fold_lanes, transpose
from tensorkiln.sizes import LARGEST_AXIS, equals, less
from tests.kernel.harness import Program, apply, on_every_target, poisoned, run
from tests.sizes.generator import POINTS, Generator

pytestmark = on_every_target
EXTENTS = (0, 1, 3, 16, 17, 37)


def ramp(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape, dtype=int) + 1).astype(dtype).reshape(shape)


def check(got, expected):
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("dtype", [DType.INT8, DType.FLOAT16, DType.FLOAT32, DType.INT64], ids=str)
def test_tails_of_symbolic_extents(target, dtype):
    def scale_rows(k, columns, out, source, scale):
        (row,) = k.parallel(2)
        for column in k.vectors(columns):
            out[row * columns + column] = source[row * columns + column] * scale[row]

    program = Program(target, scale_rows, int, dtype, dtype, dtype)
    for columns in EXTENTS:
        source, scale = ramp(2, columns, dtype=dtype.numpy), np.array([2, 3], dtype.numpy)
        program(columns, out := np.zeros_like(source), source, scale)
        check(out, source * scale[:, None])


@pytest.mark.parametrize("extent", EXTENTS)
def test_tails_of_constant_extents(target, extent):
    def number(k, out):
        for index in k.vectors(extent):
            out[index] = index + 1

    run(target, number, out := poisoned(extent))
    check(out, ramp(extent))


def test_a_stride_of_zero_or_one_at_run_time(target):
    def stretch(k, count, source_count, out, source):
        for index in k.vectors(count):
            out[index] = source[index * (1 - equals(source_count, 1))]

    program = Program(target, stretch, int, int, FLOAT32, FLOAT32)
    for source in (ramp(1), ramp(19)):
        program(19, len(source), out := poisoned(19), source)
        check(out, np.broadcast_to(source, 19))


def test_strided_reversed_and_divided_indices(target):
    def move(k, count, stride, out, source):
        for index in k.vectors(count):
            picked = source[index * 3] + source[index * stride] + source[count - 1 - index] + source[index // stride]
            out[index * 2] = picked + source[5 + index % 3]

    out, source, index = np.zeros(42, np.float32), ramp(105), np.arange(21)
    run(target, move, 21, 5, out, source)
    check(out[::2], sum(source[each] for each in (index * 3, index * 5, 20 - index, index // 5, 5 + index % 3)))
    check(out[1::2], 0)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_indices_from_memory(target, dtype):
    def look_up_and_place(k, count, gathered, scattered, source, places):
        for index in k.vectors(count):
            place = k.size(places[index], below=10)
            gathered[index], scattered[place] = source[place], source[index]

    places, source = np.random.default_rng(0).integers(1, 10, 27), ramp(27, dtype=dtype)
    expected = np.zeros(10, dtype)
    for place, value in zip(places, source, strict=True):
        expected[place] = value
    run(
        target, look_up_and_place, 27, gathered := np.zeros(27, dtype), scattered := np.zeros(10, dtype), source, places
    )
    check(gathered, source[places])
    check(scattered, expected)


@pytest.mark.parametrize("step", [1, 2, -1])
def test_inside_pads(target, step):
    def pad(k, rows, columns, out, source):
        for row in k.loop(rows + 2):
            for column in k.vectors(40):
                index = (row - 1, step * (column - 20))
                out[row * 40 + column] = k.inside(
                    index, (rows, columns), lambda at: source[at[0] * columns + at[1]], k.value(-1, FLOAT32)
                )

    program = Program(target, pad, int, int, FLOAT32, FLOAT32)
    for columns in (0, 1, 7, 33):
        program(2, columns, out := poisoned((4, 40)), source := ramp(2, columns))
        padded = np.pad(source, [(1, 1), (50, 50)], constant_values=-1)
        check(out, padded[:, 50 + step * (np.arange(40) - 20)])


def test_choose_reads_only_the_chosen_side(target):
    def join(k, first_count, out, first, second):
        def element(index):
            is_first = less(index, first_count)
            # So far away that a lane which read the wrong side would fault.
            return k.choose(is_first, lambda: first[index], lambda: second[index - first_count + is_first * 2**46])

        for index in k.vectors(30):
            out[index] = element(index)

    program = Program(target, join, int, FLOAT32, FLOAT32, FLOAT32)
    for count in (0, 5, 16, 30):
        program(count, out := poisoned(30), ramp(count), -ramp(30 - count))
        check(out, np.concatenate([ramp(count), -ramp(30 - count)]))


def test_choose_between_numbers(target):
    x = np.arange(-3, 4)
    check(apply(target, lambda x: x.builder.choose(x < 0, lambda: 7, lambda: 9), x), np.where(x < 0, 7, 9))


def test_variables_keep_the_lanes_outside_a_mask(target):
    def sum_and_mark(k, count, total, marks, source):
        sums = k.variable(0, INT32, lanes=k.width)
        for index in k.vectors(count):
            x = source[index]
            sums.set(sums.get() + x + 1)
            with k.when(x > 4), k.when((x & 1).equals(0)):
                sums.set(sums.get() + 1000)
                marks[index] = 1
        total[0] = fold_lanes(sums.get(), operator.add)

    program = Program(target, sum_and_mark, int, INT32, INT32, INT32)
    for count in EXTENTS:
        x = ramp(count, dtype=np.int32)
        program(count, total := poisoned(1, np.int32), marks := np.zeros_like(x), x)
        check(marks, (x > 4) & (x % 2 == 0))
        check(total, (x + 1 + 1000 * marks).sum())


def test_variables_through_loops_and_branches(target):
    def collatz(k, start, stop, out):
        steps, older, newer, checks = (k.variable(number) for number in (0, 0, 1, 0))
        for number in k.loop(stop, start=start):
            a, b = older.get(), newer.get()
            older.set(b)
            newer.set(a + b)
            x = k.variable(number)

            def goes_on(x=x):
                checks.set(checks.get() + 1)
                return x.get() > 1

            with k.repeat(goes_on):
                with k.when((x.get() & 1).equals(1)):
                    x.set(3 * x.get() + 1)
                with k.otherwise():
                    x.set(x.get() >> 1)
                steps.set(steps.get() + 1)
        out[0], out[1], out[2] = steps.get(), older.get(), checks.get()

    program = Program(target, collatz, int, int, INT64)
    for start, stop, expected in [(1, 8, [39, 13, 46]), (27, 28, [111, 1, 112]), (5, 5, [0, 0, 0]), (9, 2, [0, 0, 0])]:
        program(start, stop, out := poisoned(3, np.int64))
        check(out, expected)


def test_a_loop_body_may_use_what_its_condition_computed(target):
    def count_down(k, out):
        left, seen = k.variable(3), []
        with k.repeat(lambda: seen.append(left.get()) or seen[0] > 0):
            out[0] = seen[0] + out[0]
            left.set(seen[0] - 1)

    run(target, count_down, out := np.zeros(1, np.int64))
    check(out, 6)


def test_calls_and_early_returns(target):
    callee = Builder(target, "find")
    table, wanted = callee.pointer(callee.parameter(ADDRESS), INT64), callee.parameter()
    for place in callee.loop(5):
        with callee.when(table[place].equals(wanted)):
            callee.leave(place)
    callee.leave(-1)

    def search(k, out, values):
        address = k.pure(Opcode.FUNCTION_ADDRESS, ADDRESS, detail=callee.function)
        out[0], out[1] = k.call(callee.function, values, 4), k.call(address, values + 1, 1, result=INDEX)
        k.call("memset", out + 2, k.value(0, INT32), 8)
        out[3] = k.pointer((values + 2).integer, INT64)[1]

    run(target, search, out := np.full(4, 99), ramp(6, dtype=np.int64))
    check(out, [3, -1, 0, 4])


def test_calling_an_intrinsic(target):
    def read_mode(k, out):
        if target.architecture == "x86-64":
            k.call("llvm.x86.sse.stmxcsr", out)
        else:
            out[0] = k.call("llvm.aarch64.get.fpcr", result=INDEX).to(INT32)

    run(target, read_mode, out := poisoned(1, np.int32))
    check(out & ~0x3F, 0x1F80 if target.architecture == "x86-64" else 0)


def test_atomics(target):
    def exchange(k, out, cell):
        cell.atomic("store", 5)
        actions = [("add", 2), ("exchange", 9), ("compare_exchange", 1, 3), ("compare_exchange", 9, 4), ("load",)]
        for place, action in enumerate(actions):
            out[place] = cell.atomic(*action)
            k.effect(Opcode.PAUSE, None)
            cell.prefetch(1 << 40, 2)

    run(target, exchange, out := poisoned(5, np.int32), poisoned(1, np.int32))
    check(out, [5, 7, 9, 9, 4])


def test_tasks_have_scratch_of_their_own(target):
    def reverse(k, rows, columns, out, source):
        row, half = k.parallel(rows, 2)
        flag, held = k.scratch(DType.UINT8, 3), k.scratch(FLOAT32, columns)
        start = (row * 2 + half) * columns
        for column in k.vectors(columns):
            held[column] = source[start + column]
        flag[2] = (held.integer & 63).to(DType.UINT8)
        for column in k.loop(columns):
            out[start + column] = held[columns - 1 - column] + flag[2].to(FLOAT32)

    run(target, reverse, 3, 19, out := poisoned((6, 19)), source := ramp(6, 19))
    check(out, source[:, ::-1])


@pytest.mark.parametrize(
    ("side", "dtype"), [(1, "f4"), (2, "f4"), (4, "f4"), (8, "f4"), (16, "f4"), (4, "i8"), (16, "u1")]
)
def test_transpose(target, side, dtype):
    def flip(k, out, source):
        for row, vector in enumerate(transpose([source.load(row * side, side) for row in range(side)])):
            out.store(row * side, vector)

    run(target, flip, out := poisoned((side, side), dtype), source := ramp(side, side, dtype=dtype))
    check(out, source.T)


def test_folding_any_number_of_lanes(target):
    def sums(k, out, source):
        for lanes in range(1, 13):
            out[lanes - 1] = fold_lanes(source.load(0, lanes), operator.add)

    run(target, sums, out := poisoned(12), ramp(12))
    check(out, ramp(12).cumsum())


def test_report_blames_a_lane_that_is_in_use(target):
    def validate(k, count, source):
        for index in k.vectors(count):
            k.report(source[index] > 100, source[index], "{0} is too large")
            k.report(source[index] < 1, source[index], "{0} is not among 1 to {1}", count)

    program = Program(target, validate, int, INT32)
    assert [fault.message for fault in program.kernel.faults] == ["{0} is too large", "{0} is not among 1 to {1}"]
    source = ramp(19, dtype=np.int32)
    assert program(19, source) == (0, 0)
    source[18] = 500
    assert program(19, source) == (1, 500)
    source[18] = -4
    assert program(19, source) == (2, -4)


def test_index_division_rounds_down_and_never_traps(target):
    def divide(k, count, divisor, out, dividends, divisors):
        for index in k.vectors(count):
            x = k.size(dividends[index], lowest=-LARGEST_AXIS)
            own = k.size(divisors[index], lowest=1, below=100)
            results = [x // divisor, x % divisor, x // 4, x % 4, x // -3, x % -3, x // own, index % own]
            for row, result in enumerate(results):
                out[row * count + index] = result

    program, x, own = Program(target, divide, int, int, INT64, INT64, INT64), np.arange(-9, 10), np.arange(19) % 5 + 1
    program(19, 7, out := poisoned((8, 19), np.int64), x, own)
    check(out, [*np.divmod(x, 7), *np.divmod(x, 4), *np.divmod(x, -3), x // own, np.arange(19) % own])
    program(19, 0, out, x, own)
    check(out[2], x // 4)


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes_compute_as_integers_do(target, seed):
    generator = Generator(seed)
    samples, symbols = [generator.sample(3) for _ in range(12)], list(generator.points[0])

    def compute(k, out, source):
        for point in k.vectors(POINTS, lanes=4 if seed % 2 else 1):
            for row, symbol in enumerate(symbols):
                k.indices.bind(symbol, source[row * POINTS + point])
            for row, sample in enumerate(samples):
                out[2 * row * POINTS + point] = sample.size
                out[(2 * row + 1) * POINTS + point] = k.value(sample.size, DType.BOOL).to(INT64)

    source = np.array([[point[symbol] for point in generator.points] for symbol in symbols])
    run(target, compute, out := poisoned((len(samples), 2, POINTS), np.int64), source)
    check(out, np.array([(sample.values, sample.values != 0) for sample in samples], np.int64))
