"""The main job, run by a Python that has only Tensorkiln and its core dependencies."""

import pickle

import numpy as np
import onnx

import tensorkiln as kiln
from tensorkiln import ort

x = np.random.default_rng(0).standard_normal((5, 64), np.float32)
weights = onnx.numpy_helper.to_array(onnx.load("model.onnx").graph.initializer[0])
model = kiln.compile("model.onnx")
model.save("model.kiln")
results = [each(x) for each in (model, kiln.load("model.kiln"), pickle.loads(pickle.dumps(model)))]
for result in (*results, ort.InferenceSession("model.onnx").run(None, {"x": x})[0]):
    np.testing.assert_allclose(result, x @ weights @ weights, atol=1e-3)
np.savez("calibration.npz", x=np.random.default_rng(1).standard_normal((16, 5, 1024), np.float32))
assert kiln.devices() == []
print(kiln.__file__)
