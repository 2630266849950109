"""The two methods that take the place of Keras's. Keras still makes the batches and runs the callbacks."""

from __future__ import annotations

import functools
from typing import Any

import keras
import numpy as np
from keras.src.trainers.epoch_iterator import EpochIterator

from tensorkiln import settings
from tensorkiln.api.options import checked_config, checked_options
from tensorkiln.keras.predictor import Predictor, Settings

_ATTRIBUTE = "_tensorkiln_predictor"
#: `keras.Model` inherits both from its back end's trainer.
_keras_predict, _keras_predict_on_batch = keras.Model.predict, keras.Model.predict_on_batch
_settings: Settings | None = None


def install(
    *, device: str | None = None, precision: str | None = None, threads: int | None = None, cache: bool = True
) -> None:
    """From now on, `predict` and `predict_on_batch` of every Keras model run on Tensorkiln. Training stays Keras's.

    A model is compiled at its first prediction, and follows its weights as they change. One that cannot be compiled
    gives one warning, and runs on Keras. The keywords are those of `kiln.compile`. `device` and `precision` default to
    `TENSORKILN_DEVICE` and `TENSORKILN_PRECISION`, and else to the CPU and the model's own types.
    """
    global _settings
    config = checked_config(settings.drop_in_device() if device is None else device, threads, cache)
    options = checked_options(config, precision=settings.drop_in_precision() if precision is None else precision)
    if Settings(options, config) != _settings:
        _settings = Settings(options, config)
    keras.Model.predict, keras.Model.predict_on_batch = _predict, _predict_on_batch


def uninstall() -> None:
    """Gives Keras its own methods back."""
    keras.Model.predict, keras.Model.predict_on_batch = _keras_predict, _keras_predict_on_batch


def _predictor_of(model: keras.Model) -> Predictor | None:
    """A new one whenever Keras would trace again itself, as after `compile` or `quantize`."""
    if model.run_eagerly or _settings is None:
        return None
    model.make_predict_function()
    predictor: Predictor | None = vars(model).get(_ATTRIBUTE)
    if predictor is None or predictor.settings is not _settings or predictor.replaced is not model.predict_function:
        # Keras's `__setattr__` would look for layers and variables in it.
        predictor = vars(model)[_ATTRIBUTE] = Predictor(model, _settings)
    return None if predictor.has_given_up else predictor


def _run(model: keras.Model, predictor: Predictor, x: Any, *, checks_weights: bool = True) -> Any:
    try:
        outputs = predictor.run(x, checks_weights=checks_weights)
    except Exception as error:  # Whatever has gone wrong, the program worked without us.
        # If Keras cannot take the input either, its own error comes out here, and the model keeps its chance.
        outputs = _keras_predict_on_batch(model, x)
        predictor.give_up(str(error))
    return _keras_predict_on_batch(model, x) if outputs is None else outputs


@functools.wraps(_keras_predict_on_batch)
def _predict_on_batch(self: keras.Model, x: Any) -> Any:
    predictor = _predictor_of(self)
    return _run(self, predictor, x) if predictor else _keras_predict_on_batch(self, x)


@functools.wraps(_keras_predict)
def _predict(
    self: keras.Model,
    x: Any,
    batch_size: int | None = None,
    verbose: Any = "auto",
    steps: int | None = None,
    callbacks: Any = None,
) -> Any:
    if (predictor := _predictor_of(self)) is None or predictor.refuses(x):
        return _keras_predict(self, x, batch_size, verbose, steps, callbacks)
    batches = EpochIterator(x=x, batch_size=batch_size, steps_per_epoch=steps, shuffle=False)
    if batches.num_batches == 0:
        return _keras_predict(self, x, batch_size, verbose, steps, callbacks)
    # Only a callback, or the code of a dataset, can change a weight between batches.
    is_quiet = callbacks is None and all(isinstance(leaf, np.ndarray) for leaf in keras.tree.flatten(x))
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = keras.callbacks.CallbackList(
            callbacks, add_progbar=verbose != 0, verbose=verbose, epochs=1, steps=batches.num_batches, model=self
        )
    self.stop_predicting = False
    callbacks.on_predict_begin()
    results: list[Any] = []
    for first, last, (batch,) in batches:
        callbacks.on_predict_batch_begin(first)
        inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
        results.append(_run(self, predictor, inputs, checks_weights=not (is_quiet and results)))
        callbacks.on_predict_batch_end(last, {"outputs": results[-1]})
        if self.stop_predicting:
            break
    callbacks.on_predict_end()
    if not results:
        raise ValueError("`predict` was given no batches.")
    return keras.tree.map_structure(_joined, *results)


def _joined(*batches: Any) -> Any:
    if batches[0] is None or len(batches) == 1:
        return batches[0]
    if all(isinstance(each, np.ndarray) and each.shape[1:] == batches[0].shape[1:] for each in batches):
        return np.concatenate(batches) if batches[0].ndim else np.stack(batches)
    if keras.backend.backend() != "tensorflow":
        return np.concatenate(batches)
    from keras.src.backend.tensorflow import trainer

    tensors = [keras.ops.convert_to_tensor(each) if isinstance(each, np.ndarray) else each for each in batches]
    return trainer.convert_to_np_if_not_ragged(trainer.potentially_ragged_concat(tensors))
