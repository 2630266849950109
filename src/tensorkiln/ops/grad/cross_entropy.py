"""The gradients of the negative log-likelihood, and of a log-softmax before it, with no one-hot tensor in memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import INT64, Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, math, where
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.sizes import Index, Size


@dataclass(frozen=True)
class NllGradient(Map):
    """Each label's term at its class, and zeros elsewhere. Both inputs have size 1 on the axis of classes.

    Given log-probabilities too, it is the gradient of their logits: each class loses its probability's share of the
    term. That reads and writes a language model's largest tensor once, where separate operators would four times.
    """

    is_heavy = True

    axis: int
    classes: Size

    def infer(self, labels: TensorType, terms: TensorType, *log_probabilities: TensorType) -> TensorType:
        self.expect(labels == TensorType(INT64, terms.shape), "a term for each label", labels, terms)
        return TensorType(terms.dtype, ops.with_axis(terms.shape, self.axis, self.classes))

    def reference(self, labels: Array, terms: Array, *log_probabilities: Array) -> Array:
        assert isinstance(self.classes, int)
        classes = np.arange(self.classes).reshape(-1, *[1] * (labels.ndim - 1 - self.axis))
        result = np.where(classes == labels, terms, 0)
        return np.asarray(result - np.exp(log_probabilities[0]) * terms if log_probabilities else result)

    def element(
        self, k: KernelBuilder, index: Index, labels: Operand, terms: Operand, *log_probabilities: Operand
    ) -> Value:
        row = ops.with_axis(index, self.axis, 0)
        result = where(labels[row].equals(k.value(index[self.axis], INT64)), terms[row], 0)
        exp = math.exp_nonpositive if terms.dtype.bits == 32 else math.exp
        return result - exp(log_probabilities[0][index]) * terms[row] if log_probabilities else result

    def cost(self, labels: TensorType, terms: TensorType, *log_probabilities: TensorType) -> Size:
        return 16 if log_probabilities else 0


def log_softmax_gradient(gradient: Tensor, log_probabilities: Tensor, axis: int) -> Tensor:
    """In the type that is computed in."""
    if gradient.node and isinstance(nll := gradient.operator, NllGradient) and nll.axis == axis:
        labels, terms, *others = gradient.node.inputs
        if not others:
            return ops.apply(
                nll, labels, terms, ops.with_shape(ops.cast(log_probabilities, terms.dtype), gradient.shape)
            )
    gradient = ops.upcast(gradient)
    shares = ops.exp(ops.cast(log_probabilities, gradient.dtype))
    return ops.subtract(gradient, ops.multiply(shares, ops.reduce("add", gradient, [axis])))
