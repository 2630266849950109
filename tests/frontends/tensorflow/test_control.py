"""Branches, loops and tensor arrays."""

import pytest

from tests.frontends.tensorflow.agreement import all_of, assert_agrees, normal, tf

INPUTS = abs(normal(1, 3)), abs(normal(5, 3))


def test_branches():
    cases = {
        "on data": lambda x: tf.cond(tf.reduce_sum(x) > 5, lambda: (x * 2, 1), lambda: (x - 1, 2)),
        "of two shapes": lambda x: tf.cond(tf.shape(x)[0] > 3, lambda: tf.gather(x, [4, 3]), lambda: x),
        "case": lambda x: tf.switch_case(tf.shape(x)[0], [lambda: x, lambda: -x, lambda: x * x]),
        "assertion": lambda x: (tf.debugging.assert_less(x, 100.0), x + 1)[1],
    }
    assert_agrees(all_of(cases), *INPUTS)


@pytest.mark.on_opencl_too
def test_scans_in_both_directions():
    cases = {
        "forward": lambda x: tf.scan(lambda a, b: a / 2 + b, x),
        "backward": lambda x: tf.scan(lambda a, b: a / 2 + b, x, reverse=True),
        "fold": lambda x: tf.foldr(lambda a, b: a * b + 1, x),
        "nested": lambda x: tf.map_fn(lambda row: tf.scan(lambda a, b: a + b * tf.reduce_sum(row), row), x),
    }
    assert_agrees(all_of(cases), *INPUTS)


def until_large(x):
    steps, history = 0, tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=())
    while tf.reduce_sum(x) < 8:
        history = history.write(steps, tf.reduce_sum(x))
        x, steps = x * 2, steps + 1
    return x, steps, history.stack()


def reads_what_it_writes(x):
    rows = tf.TensorArray(tf.float32, 6).write(0, x).write(1, x)
    for i in tf.range(2, 6):
        rows = rows.write(i, rows.read(i - 1) + rows.read(i - 2))
    return rows.stack()


def writes_here_and_there(x):
    odd, late = tf.TensorArray(tf.float32, 5, element_shape=[3]), tf.TensorArray(tf.float32, 6, element_shape=[3])
    for i in tf.range(2):
        odd = odd.write(3 - 2 * i, x[0] * tf.cast(i + 1, tf.float32))
    i = 2
    while i <= tf.shape(x)[0] - 1:
        late, i = late.write(i, x[i]), i + 1
    return odd.stack(), late.stack(), i


def grows_and_breaks(x):
    for i in tf.range(10):
        tf.autograph.experimental.set_loop_options(shape_invariants=[(x, tf.TensorShape([None, 3]))])
        if tf.shape(x)[0] > 6:
            break
        x = tf.concat([x, x[-1:] + tf.cast(i, tf.float32)], 0)
    return x


@pytest.mark.parametrize("function", [until_large, reads_what_it_writes, writes_here_and_there, grows_and_breaks])
def test_loops(function):
    assert_agrees(function, *INPUTS, autograph=True)


def test_a_scan_is_a_counted_loop_with_its_products_outside():
    weights, x = tf.Variable(normal(3, 3)), normal(6, 2, 3)
    model = assert_agrees(lambda x: tf.scan(lambda a, b: tf.tanh(a + b @ weights), x, x[0]), x, x[:2])
    dispatches = model.profile({"x": x}, seconds=0.01).dispatches
    assert [each.calls for each in dispatches if "matmul" in each.name] == [1]
    assert max(each.calls for each in dispatches) == 6
