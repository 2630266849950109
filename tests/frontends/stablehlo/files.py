"""Small models in each form that a file of StableHLO has."""

import io
from functools import cache

import jax
from jax import export
from jax.extend.mlir import ir
from jax.interpreters import mlir

from tests.frontends.stablehlo.agreeing import normal

FORMS = ("exported", "portable", "bytecode", "text")


def dense(x):
    with jax.named_scope("layer"):
        return {"y": jax.nn.gelu(x @ normal(3, 40), approximate=False)}


def in_form(exported, form):
    if form in ("exported", "portable"):
        return bytes(exported.serialize() if form == "exported" else exported.mlir_module_serialized)
    if form == "text":
        return exported.mlir_module().encode()
    with mlir.make_ir_context():
        ir.Module.parse(exported.mlir_module()).operation.write_bytecode(file := io.BytesIO())
    return file.getvalue()


@cache
def written(form):
    return in_form(export.export(jax.jit(dense))(jax.ShapeDtypeStruct(export.symbolic_shape("batch, 3"), "f")), form)


OLDER_OPERATIONS = b"""// What TensorFlow and PyTorch's exporters write, and JAX does not.
!x = tensor<2x3xf32>
!v = tensor<3xf32>
!s = tensor<f32>
func.func @second(%x: !x) -> !x {
  %y = stablehlo.negate %x : !x
  return %y : !x
}
func.func @first(%x: !x, %i: tensor<2x2xi32>) -> (!x, tensor<2xf32>, tensor<2x2xf32>, tensor<2x2xf32>, !x, !x, !x, !x,
    tuple<!x, tensor<2x?xf32>>, tensor<2x?xf32>, !x, !x, !x) {
  %w = stablehlo.constant dense_resource<weights> : !v
  %0 = chlo.broadcast_add %x, %w {broadcast_dimensions = array<i64: 1>} : (!x, !v) -> !x
  %1 = stablehlo.dot %x, %w : (!x, !v) -> tensor<2xf32>
  %2 = stablehlo.einsum %x, %x, config = "ab,cb->ca" : (!x, !x) -> tensor<2x2xf32>
  %3 = "stablehlo.torch_index_select"(%x, %i) {dim = 1 : i64, batch_dims = 1 : i64}
    : (!x, tensor<2x2xi32>) -> tensor<2x2xf32>
  %zero = stablehlo.constant dense<0.0> : !s
  %4 = "stablehlo.map"(%x, %x) ({
    ^bb0(%a: !s, %b: !s):
      %positive = stablehlo.maximum %a, %zero : !s
      %product = stablehlo.multiply %positive, %b : !s
      stablehlo.return %product : !s
  }) {dimensions = array<i64: 0, 1>} : (!x, !x) -> !x
  %5, %mean, %variance = "stablehlo.batch_norm_training"(%x, %w, %w) {epsilon = 1.0e-3 : f32, feature_index = 1 : i64}
    : (!x, !v, !v) -> (!x, !v, !v)
  %6 = "stablehlo.batch_norm_inference"(%x, %w, %w, %w, %w) {epsilon = 1.0e-3 : f32, feature_index = 1 : i64}
    : (!x, !v, !v, !v, !v) -> !x
  %square = stablehlo.multiply %x, %x : !x
  %7:3 = "stablehlo.batch_norm_grad"(%x, %w, %mean, %variance, %square)
    {epsilon = 1.0e-3 : f32, feature_index = 1 : i64} : (!x, !v, !v, !v, !x) -> (!x, !v, !v)
  %corner = stablehlo.slice %i [0:1, 0:1] : (tensor<2x2xi32>) -> tensor<1x1xi32>
  %two = stablehlo.reshape %corner : (tensor<1x1xi32>) -> tensor<i32>
  %flag = stablehlo.convert %two : (tensor<i32>) -> tensor<i1>
  %chosen = "stablehlo.if"(%flag) ({
    %negated = stablehlo.composite "my.negate" %x {decomposition = @second} : (!x) -> !x
    stablehlo.return %negated : !x
  }, {
    stablehlo.return %x : !x
  }) : (tensor<i1>) -> !x
  %row = stablehlo.slice %i [0:1, 0:2] : (tensor<2x2xi32>) -> tensor<1x2xi32>
  %flat = stablehlo.reshape %row : (tensor<1x2xi32>) -> tensor<2xi32>
  %before = stablehlo.reverse %flat, dims = [0] : tensor<2xi32>
  %zeros = stablehlo.constant dense<0> : tensor<2xi32>
  %ones = stablehlo.constant dense<1> : tensor<2xi32>
  %ends = stablehlo.add %flat, %before : tensor<2xi32>
  %sliced = stablehlo.real_dynamic_slice %x, %zeros, %ends, %ones
    : (!x, tensor<2xi32>, tensor<2xi32>, tensor<2xi32>) -> tensor<2x?xf32>
  %8 = stablehlo.tuple %chosen, %sliced : tuple<!x, tensor<2x?xf32>>
  %one = stablehlo.constant dense<1.0> : !s
  %9 = stablehlo.dynamic_pad %x, %one, %before, %zeros, %zeros
    : (!x, !s, tensor<2xi32>, tensor<2xi32>, tensor<2xi32>) -> tensor<2x?xf32>
  %10 = chlo.lgamma %x : !x -> !x
  %11 = chlo.erf %x : !x -> !x
  %12 = "stablehlo.sort"(%x) ({
    ^bb0(%a: !s, %b: !s):
      %left = stablehlo.abs %a : !s
      %right = stablehlo.abs %b : !s
      %order = stablehlo.compare LT, %right, %left : (!s, !s) -> tensor<i1>
      stablehlo.return %order : tensor<i1>
  }) {dimension = 1 : i64} : (!x) -> !x
  return %0, %1, %2, %3, %4, %5, %6, %7#0, %8, %9, %10, %11, %12 : !x, tensor<2xf32>, tensor<2x2xf32>, tensor<2x2xf32>,
    !x, !x, !x, !x, tuple<!x, tensor<2x?xf32>>, tensor<2x?xf32>, !x, !x, !x
}
{-# dialect_resources: { builtin: { weights: "0x040000000000803F0000004000008040" } } #-}
"""
