"""Models of one node whose sizes are all dynamic, run compiled, interpreted and by another engine."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tensorkiln
from tensorkiln.frontends.onnx.reader import read
from tensorkiln.graph import Interpreter
from tests.frontends.onnx.spelling import peer

random = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return random.standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int64):
    return random.integers(low, high, shape).astype(dtype)


def floats(*values):
    return np.array(values, np.float32)


class Fed:
    """An input of the model, whose sizes are dynamic unless `fixed` names their axes. A bare array is a weight."""

    def __init__(self, example, fixed=()):
        self.example = np.asarray(example)
        self.shape = [size if axis in fixed else None for axis, size in enumerate(self.example.shape)]


def whole(array):
    return Fed(array, range(np.ndim(array)))


class Single:
    def __init__(self, op_type, *inputs, outputs=1, opset=22, domain="", **attributes):
        given = {f"in{place}": value for place, value in enumerate(inputs) if value is not None}
        self.fed = {name: value for name, value in given.items() if isinstance(value, Fed)}
        self.outputs = [f"out{place}" for place in range(outputs)]
        names = ["" if value is None else f"in{place}" for place, value in enumerate(inputs)]
        graph = helper.make_graph(
            [helper.make_node(op_type, names, self.outputs, domain=domain, **attributes)],
            "single",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(fed.example.dtype), fed.shape)
                for name, fed in self.fed.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in self.outputs],
            [numpy_helper.from_array(np.asarray(value), name) for name, value in given.items() if name not in self.fed],
        )
        self.proto = helper.make_model(graph, opset_imports=[helper.make_opsetid(domain, opset)], ir_version=10)
        self.model = tensorkiln.compile(self.proto, cache=False)

    def feeds(self, arrays):
        return dict(zip(self.fed, map(np.asarray, arrays or [fed.example for fed in self.fed.values()]), strict=True))

    def __call__(self, *arrays):
        results = self.model.run(self.feeds(arrays))
        return [results[name] for name in self.outputs]

    def interpreted(self, *arrays):
        return list(Interpreter().run_network(read(self.proto).network, self.feeds(arrays)).values())

    def by_onnxruntime(self, *arrays):
        return peer(self.proto, self.feeds(arrays))

    def by_standard(self, *arrays):
        return ReferenceEvaluator(self.proto).run(None, self.feeds(arrays))

    def check(self, *arrays, expected=None, oracle=by_onnxruntime, tolerance=2e-5):
        """Both the kernels and the references must give what is expected, on these inputs or else on the examples."""
        expected = oracle(self, *arrays) if expected is None else expected
        for results in (self(*arrays), self.interpreted(*arrays)):
            for result, wanted in zip(results, expected, strict=True):
                assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
                if wanted.dtype.kind == "f":
                    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                    np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * scale)
                else:
                    np.testing.assert_array_equal(result, wanted)
        return self
