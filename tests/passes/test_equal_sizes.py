import numpy as np
import pytest

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT64
from tensorkiln.errors import InputError
from tensorkiln.graph import Graph
from tensorkiln.ops.control.bodies import open_body
from tensorkiln.ops.control.if_loop import branch
from tensorkiln.sizes import Symbol
from tests.library.networks import Compiled
from tests.passes.rewritten import Rewritten, weights


def checked_sum(x, y):
    return ops.add(x, ops.with_shape(y, x.shape))


def test_sizes_that_are_checked_to_be_equal_get_one_spelling():
    rewritten = Rewritten(checked_sum, ("n", 4), ("n", 4))
    assert rewritten.names == ["add"]
    assert rewritten.graph.inputs[0].shape == rewritten.graph.inputs[1].shape


def test_the_check_stays_in_the_inputs_own_symbols():
    rewritten = Rewritten(checked_sum, ("n",), ("n",))
    (check,) = rewritten.nodes(ops.Require)
    assert set(check.operator.bad_values) == {x.type.shape[0] for x in rewritten.network.inputs}
    with pytest.raises(InputError, match="sizes 2 and 3 to agree"):
        rewritten.run(rewritten.network, [np.zeros(3), np.zeros(2)])


def test_repeated_and_implied_checks_go():
    def function(x, y, z):
        for first, second in [(x, y), (y, z), (z, x), (y, x)]:
            ops.require_equal(first.shape[0], second.shape[0])
        return ops.add(ops.add(x, y), z)

    rewritten = Rewritten(function, ("n",), ("n",), ("n",))
    assert len(rewritten.nodes(ops.Require)) == 2
    assert rewritten.names == ["add", "add"]


def test_sizes_that_only_broadcast_stay_apart():
    rewritten = Rewritten(ops.add, ("n",), ("m",))
    assert rewritten.check(n=1, m=3)[0].shape == (3,)
    assert rewritten.check(n=0, m=1)[0].shape == (0,)


def test_a_broadcast_gives_way_to_the_size_that_it_must_equal():
    rewritten = Rewritten(lambda x, y: ops.with_shape(ops.add(x, y), x.shape), ("n",), ("m",))
    assert rewritten.names == ["broadcast", "add"]
    rewritten.check(n=4, m=1)
    with pytest.raises(InputError):
        rewritten.run(rewritten.network, [np.zeros(1), np.zeros(4)])


def test_positions_cut_from_a_table_limit_the_length():
    def function(x):
        return ops.add(x, ops.narrow(weights(8), 0, 0, sizes.minimum(x.shape[0], 8)))

    rewritten = Rewritten(function, ("n",))
    assert rewritten.names == ["slice", "add"]
    with pytest.raises(InputError, match="at most 8, but got 9"):
        rewritten.run(rewritten.network, [np.zeros(9)])


def test_a_checked_range_settles_a_maximum():
    def function(x):
        ops.require(sizes.at_most(1, x.shape[0] // 2), "needs two")
        return ops.narrow(x, 0, 0, sizes.maximum(x.shape[0] - 2, 0))

    graph = Rewritten(function, ("n",)).graph
    assert graph.outputs[0].shape == (graph.inputs[0].shape[0] - 2,)


def test_the_open_size_of_a_reshape_ties_two_batches():
    def function(x, y):
        total = ops.add(x, y)
        heads = total.count // (x.shape[0] * 4)
        ops.require(sizes.equals(total.count, x.shape[0] * heads * 4), "cannot reshape")
        return ops.add(ops.reshape(total, (x.shape[0], heads, 4)), weights(3, 4))

    rewritten = Rewritten(function, ("n", 12), ("m", 12))
    assert rewritten.graph.outputs[0].shape == (rewritten.graph.inputs[0].shape[0], 3, 4)
    assert rewritten.names.count("broadcast") == 1
    rewritten.check(n=3, m=1)


def test_a_late_check_says_nothing_of_an_early_size():
    def function(x, count):
        ops.require_equal(x.shape[0], ops.read_size(count, Symbol("count")))
        return ops.exp(x)

    rewritten = Rewritten(function, ("n",), (INT64, ()), arrays=[np.ones(3), 3])
    assert rewritten.graph.outputs[0].shape == rewritten.network.inputs[0].type.shape
    assert [node.operator.name for node in rewritten.nodes()] == ["readsize", "require", "exp"]


def test_a_tensor_is_read_once():
    def function(count):
        return ops.add(*(ops.iota(ops.read_size(count, Symbol(name))) for name in ("first", "second")))

    rewritten = Rewritten(function, (INT64, ()), arrays=[3])
    assert rewritten.names == ["iota", "add"]
    assert len(rewritten.nodes(ops.ReadSize)) == 1


def test_what_a_branch_checks_holds_inside_it_alone():
    def function(x, y):
        with open_body(Graph()) as then:
            first = checked_sum(ops.multiply(x, 1), y)
        with open_body(Graph()) as otherwise:
            second = ops.exp(x)
        return [*branch(sizes.less(3, x.shape[0]), then, otherwise, [(first, second)]), ops.exp(y)]

    rewritten = Rewritten(function, ("n",), ("m",))
    rewritten.check(n=2, m=7)
    names = [node.operator.name for node in rewritten.nodes()[0].operator.then.nodes]
    assert "require" in names
    assert "multiply" not in names


def test_a_broadcast_is_still_checked_when_one_side_becomes_a_number():
    def function(x, y):
        ops.require_equal(y.shape[0], 5)
        return ops.add(x, y)

    rewritten = Rewritten(function, ("n",), ("m",))
    with pytest.raises(InputError, match="to agree"):
        rewritten.run(rewritten.network, [np.zeros(3), np.zeros(5)])


def test_what_follows_from_a_broadcast_fitting_cannot_show_that_it_fits():
    def function(x):
        ops.require(sizes.at_most(2, x.shape[0]), "needs two")
        return ops.add(ops.narrow(x, 0, 0, x.shape[0] - 2), x)

    rewritten = Rewritten(function, ("n",), n=3)
    with pytest.raises(InputError, match="to agree"):
        rewritten.run(rewritten.network, [np.zeros(2)])


def test_checks_that_contradict_each_other_fail_at_run_time():
    def impossible(x):
        ops.require_equal(x.shape[2], 1)
        pooled = ops.pool("add", ops.full(x.shape, 1, x.dtype), [ops.Window(4)])
        return ops.add(pooled, ops.pool("add", x, [ops.Window(4)]))

    model = Compiled(impossible, (1, 1, "length")).model
    for length in 1, 4:
        with pytest.raises(InputError):
            model.run({"x0": np.ones((1, 1, length), np.float32)})
