"""SavedModels: signatures, variables and tables, and what a file must never make us do."""

import shutil

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import cli
from tests.frontends.tensorflow.agreement import assert_same, integers, normal, tf


class Solver(tf.Module):
    """Power iteration, to a tolerance."""

    def __init__(self):
        self.matrix, self.tolerance = tf.Variable(abs(normal(16, 16)), name="matrix"), tf.Variable(1e-2)
        keys = tf.lookup.KeyValueTensorInitializer(tf.constant([4, 7], tf.int64), tf.constant([1, 2], tf.int64))
        self.table = tf.lookup.StaticHashTable(keys, 0)

    @tf.function(input_signature=[tf.TensorSpec([None, 16], name="start")])
    def solve(self, x):
        steps, change = 0, 1.0
        while change > self.tolerance:
            following = tf.math.l2_normalize(x @ self.matrix, 1)
            x, change, steps = following, tf.reduce_max(abs(following - x)), steps + 1
        return {"vector": x, "steps": steps}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])
    def rows(self, ids):
        return tf.gather(self.matrix, self.table.lookup(ids))


@pytest.fixture(scope="module")
def solver():
    return Solver()


@pytest.fixture(scope="module")
def folder(solver, tmp_path_factory):
    path = tmp_path_factory.mktemp("solver")
    tf.saved_model.save(solver, path, {"serving_default": solver.solve, "rows": solver.rows})
    return path


@pytest.mark.on_opencl_too
def test_a_while_loop(solver, folder):
    model = kiln.compile(folder)
    for batch in 1, 3:
        assert_same(model.run({"start": normal(batch, 16)}), solver.solve(normal(batch, 16)))


def test_signatures(solver, folder, capsys):
    ids = integers(3, 9, 12).astype(np.int64)
    assert_same(kiln.compile(folder / "saved_model.pb", signature="rows")(ids), solver.rows(ids))
    loaded = tf.saved_model.load(folder)
    for model in kiln.compile(loaded.signatures["rows"]), kiln.compile(loaded, signature="rows"):
        assert_same(model(ids), loaded.signatures["rows"](ids=ids))
    with pytest.raises(kiln.InputError, match=r"no signature 'other'\. Choose among 'rows', 'serving_default'"):
        kiln.compile(folder, signature="other")
    with pytest.raises(SystemExit, match="0"):
        cli.main(["inspect", str(folder), "--signature", "rows"])
    assert "ids" in capsys.readouterr().out


def test_one_from_tensorflow_1(tmp_path):
    v1, x = tf.compat.v1, normal(2, 3)
    with tf.Graph().as_default(), v1.Session() as session:
        given = v1.placeholder(tf.float32, [None, 3])
        weights = [v1.Variable(normal(3, 3), use_resource=each) for each in (False, True)]
        result = given @ weights[0] @ weights[1] * v1.placeholder_with_default(2.0, [])
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "old"), {"x": given}, {"y": result})
        expected = session.run(result, {given: x})
    assert_same(kiln.compile(tmp_path / "old")(x), expected)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("saved_model.pb", lambda content: content[: len(content) // 2], "cut off or damaged"),
        ("variables/variables.index", None, "needs variables/variables.index"),
        ("variables/variables.index", lambda content: content[:40], "missing or damaged"),
        ("variables/variables.data-00000-of-00001", None, "missing or damaged"),
        ("variables/variables.data-00000-of-00001", lambda content: bytes(len(content)), "missing or damaged"),
    ],
)
def test_damage(name, change, message, folder, tmp_path):
    kiln.compile(folder)
    path = shutil.copytree(folder, tmp_path / "copy") / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(kiln.ModelError, match=message):
        kiln.compile(tmp_path / "copy")


def saved(function, folder, module=None):
    traced = tf.function(function, input_signature=[tf.TensorSpec([2], name="x")], autograph=False)
    tf.saved_model.save(module or tf.Module(), folder, traced)
    return folder


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, path: (tf.io.write_file(path, "written"), x)[1], "WriteFile.*reads or writes files"),
        (lambda x, path: (tf.print(x, output_stream=f"file://{path}"), x)[1], "writes a file"),
        (lambda x, path: x * tf.strings.to_number(tf.io.read_file(path)), "ReadFile.*reads or writes files"),
        (lambda x, path: tf.py_function(pytest.fail, [x], tf.float32), "calls Python"),
    ],
)
def test_no_operator_with_an_effect_is_run(function, message, tmp_path):
    with pytest.raises(kiln.UnsupportedError, match=message):
        kiln.compile(saved(lambda x: function(x, str(tmp_path / "mark")), tmp_path / "model"))
    assert not (tmp_path / "mark").exists()


def test_no_initialiser_is_run(tmp_path):
    class Marking(tf.saved_model.experimental.TrackableResource):
        def _create_resource(self):
            return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[])

        def _initialize(self):
            tf.io.write_file(str(tmp_path / "mark"), "written")

    (module := tf.Module()).resource = Marking()
    folder = saved(lambda x: x + 1, tmp_path / "model", module)
    assert_same(kiln.compile(folder)(normal(2)), normal(2) + 1)
    assert not (tmp_path / "mark").exists()
    tf.saved_model.load(folder)
    assert (tmp_path / "mark").exists()
