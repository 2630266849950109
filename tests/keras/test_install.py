"""`tensorkiln.keras.install`."""

import copy
import gc
import warnings
import weakref

import numpy as np
import pytest

import tensorkiln as kiln
from tests.frontends.keras.networks import keras, layers, seeded
from tests.frontends.tensorflow.agreement import assert_same, integers, normal, tf

import tensorkiln.keras  # isort: skip
from tensorkiln.keras import predictor  # isort: skip

X = normal(10, 4)
pytestmark = pytest.mark.filterwarnings("error:.*runs on Keras")


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """The compiled model of each call."""
    seen, run = [], kiln.Model.run
    monkeypatch.setattr(kiln.Model, "run", lambda self, feeds: (seen.append(self), run(self, feeds))[1])
    tensorkiln.keras.install(device=kiln.compile.__kwdefaults__["device"])
    yield seen
    tensorkiln.keras.uninstall()


def perceptron():
    return seeded(keras.Sequential([keras.Input((4,)), layers.Dense(5), layers.BatchNormalization(), layers.Dense(2)]))


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[index * 5 : index * 5 + 5], np.zeros(5)


def test_every_kind_of_data(runs):
    model = perceptron()
    dataset = tf.data.Dataset.from_tensor_slices((X, X)).batch(4)
    sources = [X, X.astype(np.float64), tf.constant(X), dataset, dataset.filter(lambda *_: True), Batches()]
    for source in [*sources, ((X[i : i + 3],) for i in range(0, 10, 3))]:
        assert_same(model.predict(source, verbose=0), model(X))
    assert_same(model.predict(X, batch_size=3, steps=2, verbose=0), model(X[:6]))
    assert_same(model.predict_on_batch(X[:1]), model(X[:1]))
    assert (len(runs), len(set(runs))) == (18, 1)


def test_lists_and_dicts():
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    assert_same(keras.Model([a, b], [a - b, a * b]).predict([X, X + 1], 4, 0), [X - (X + 1), X * (X + 1)])
    assert_same(keras.Model({"a": a, "b": b}, {"y": a - b}).predict({"b": X, "a": 3 * X}, 4, 0), {"y": 2 * X})


def test_callbacks_and_the_progress_bar(capsys):
    model, seen = perceptron(), []

    class Meddling(keras.callbacks.Callback):
        def on_predict_batch_end(self, batch, logs):
            seen.append(logs["outputs"])
            self.model.weights[-1].assign_add([1.0, 1.0])
            self.model.stop_predicting = batch == 1

    expected = np.array(model(X[:8])) + np.float32([[0]] * 4 + [[1]] * 4)
    assert_same(model.predict(X, batch_size=4, verbose=1, callbacks=[Meddling()]), expected)
    assert_same(np.concatenate(seen), expected)
    assert "2/3" in capsys.readouterr().out.replace("3/3", "2/3")


@pytest.mark.on_opencl_too
def test_it_follows_the_weights_with_one_more_compilation(runs, tmp_path):
    model = perceptron()
    model.compile("sgd", "mse")
    model.save_weights(tmp_path / "first.weights.h5")
    changes = [
        lambda: None,
        lambda: model.fit(X, X[:, :2], verbose=0),
        lambda: model.train_on_batch(X, X[:, :2]),
        lambda: model.set_weights([2 * abs(weight) for weight in model.get_weights()]),
        lambda: model.load_weights(tmp_path / "first.weights.h5"),
        lambda: model.weights[0].assign(model.weights[0] + 1),
        lambda: model.weights[0].value[0, 0].assign(7.0),
        lambda: model.weights[0].value.scatter_nd_add([[1, 1]], [3.0]),
        lambda: model.weights[0].value.scatter_nd_add([[1, 1]], [3.0]),
    ]
    for change in changes:
        change()
        assert_same(model.predict_on_batch(X), model(X))
    assert (len(runs), len(set(runs))) == (len(changes), 2)


def test_weights_that_stay_are_frozen_again(runs, monkeypatch):
    model = perceptron()
    model.predict_on_batch(X)
    monkeypatch.setattr(predictor, "_PATIENCE", 0)
    for value in 1.0, 2.0:
        model.weights[-1].assign([value, value])
        for _ in range(2):
            assert_same(model.predict_on_batch(X), model(X))
    assert [len(each.inputs) > 1 for each in runs] == [False, True, False, True, False]
    assert runs[1] is runs[3]


def test_other_things_that_change():
    gain, normalization = tf.Variable(2.0), layers.Normalization()

    class Scaled(keras.Model):
        offset = 0.0

        def __init__(self):
            super().__init__()
            self.normalization = normalization

        def call(self, x):
            return self.normalization(x) * gain

        def predict_step(self, data):
            return self(data[0]) + self.offset

    def set_offset():
        model.offset = 1.0
        model.compile()

    normalization.build((None, 4))
    model = Scaled()
    for change in lambda: None, lambda: gain.assign(3.0), lambda: normalization.adapt(X * 3 + 1), set_offset:
        change()
        assert_same(model.predict(X, verbose=0), model(X) + model.offset)


def test_a_size_that_is_seen_to_vary_needs_one_more_compilation(runs):
    model = seeded(keras.Sequential([keras.Input((None, 4)), layers.Dense(2)]))
    for steps in 3, 5, 7, 3:
        assert_same(model.predict_on_batch(normal(2, steps, 4)), model(normal(2, steps, 4)))
    assert len(set(runs)) == 2
    uneven = model.predict(((normal(1, steps, 4),) for steps in (2, 3)), verbose=0)
    assert uneven.row_lengths().numpy().tolist() == [2, 3]


@pytest.mark.parametrize(
    ("layer", "x", "reason"),
    [
        (lambda: layers.Lambda(tf.math.lgamma, (4,)), abs(X), "Lgamma"),
        (lambda: layers.StringLookup(vocabulary=["a"]), tf.constant([["a"], ["b"]]), "strings"),
        (lambda: layers.Dense(2), tf.sparse.from_dense(X), "sparse"),
    ],
)
def test_what_cannot_be_compiled_runs_on_keras_with_one_warning(layer, x, reason, runs):
    model = keras.Sequential([layer()])
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = [model.predict(x, batch_size=1, verbose=0), model.predict_on_batch(x)]
    (warning,) = (each for each in caught if "runs on Keras" in str(each.message))
    assert reason in str(warning.message)
    assert warning.filename == __file__
    assert_same(results, [model(x)] * 2)
    assert not runs


def test_a_bad_input_gets_kerass_own_error_and_spoils_nothing(runs):
    model = keras.Sequential(
        [keras.Input((3,), dtype="int32"), layers.Embedding(5, 2), layers.Flatten(), layers.Dense(1)]
    )
    with pytest.raises(ValueError, match="incompatible"):
        model.predict_on_batch(integers(0, 5, 2, 4))
    with pytest.raises(tf.errors.InvalidArgumentError):
        model.predict_on_batch(integers(5, 9, 2, 3))
    runs.clear()
    assert_same(model.predict_on_batch(ids := integers(0, 5, 2, 3)), model(ids))
    assert runs


def test_a_model_can_still_be_saved_copied_and_collected(tmp_path):
    expected = (model := perceptron()).predict(X, verbose=0)
    model.export(tmp_path / "exported", verbose=False)
    assert_same(copy.deepcopy(model)(X), expected)
    (other := perceptron()).predict(X, verbose=0)
    reference = weakref.ref(other)
    del other
    gc.collect()
    assert reference() is None


def test_uninstalling(runs):
    tensorkiln.keras.uninstall()
    assert_same((model := perceptron()).predict_on_batch(X), model(X))
    assert not runs
