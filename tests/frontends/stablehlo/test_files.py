"""Files of StableHLO in each form, operations that JAX never writes, and files that are refused."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import export

import tensorkiln as kiln
from tensorkiln.cli import main
from tests.frontends.stablehlo.agreeing import assert_same, kinds, normal
from tests.frontends.stablehlo.files import FORMS, OLDER_OPERATIONS, dense, written

X = normal(2, 3)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_file(form, tmp_path):
    (path := tmp_path / "model").write_bytes(written(form))
    model = kiln.compile(path)
    assert [port.name for port in (*model.inputs, *model.outputs)] == ["x", "y"]
    assert model.inputs[0].shape == ("batch" if form == "exported" else "x[0]", 3)
    assert_same(model(normal(5, 3)), dense(normal(5, 3))["y"])
    # The GELU, whose erfc XLA has expanded, is the product's epilogue.
    assert kinds(model) == ["matmul"]
    assert "layer/dot_general" in model.profile({"x": X}, seconds=0).dispatches[0].origins


def test_an_export_with_its_gradient_and_an_input_that_it_ignores():
    content = export.export(jax.jit(lambda key, x: x * x))(jax.random.key(0), X).serialize(vjp_order=1)
    model = kiln.compile(content)
    assert [str(port) for port in model.inputs] == ["'input_0' (uint32, (2,))", "'x' (float32, (2, 3))"]
    assert_same(model(np.zeros(2, "uint32"), X), X * X)


def test_the_commands_take_a_file_and_a_warm_start_needs_no_jax(tmp_path, capsys):
    (path := tmp_path / "model.jax").write_bytes(written("exported"))
    np.save(tmp_path / "x.npy", X)
    fed = ([name, "--input", f"x={tmp_path / 'x.npy'}"] for name in ("inspect", "run", "compare", "trace"))
    for command in *fed, ["compile", "-o", str(tmp_path / "model.kiln")]:
        with pytest.raises(SystemExit) as exit:
            main([command[0], str(path), *command[1:]])
        assert not exit.value.code, capsys.readouterr()
    kiln.compile(path)
    script = f"import sys, tensorkiln; tensorkiln.compile({str(path)!r}); print([x for x in sys.modules if 'jax' in x])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_without_jaxlib_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxlib", None)
    with pytest.raises(kiln.UnsupportedError, match=r"tensorkiln\[jax\]"):
        kiln.compile(b"module {}")


def test_operations_of_other_producers():
    x, i = normal(2, 3), np.array([[2, 0], [1, 7]], "int32")
    with pytest.raises(kiln.InputError, match="Choose one of 'second', 'first' with `signature`"):
        kiln.compile(OLDER_OPERATIONS)
    assert_same(kiln.compile(OLDER_OPERATIONS, signature="second")(x), -x)
    weights, normalized = np.array([1, 2, 4], "f"), (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3)
    gradients = jax.vjp(lambda y: (y - y.mean(0)) / (y.var(0) + 1e-3) ** 0.5 * weights, x)[1](x * x)
    expected = [
        *(x + weights, x @ weights, np.einsum("ab,cb->ca", x, x), np.take_along_axis(x, i.clip(0, 2), 1)),
        *(
            np.maximum(x, 0) * x,
            normalized * weights + weights,
            (x - weights) / np.sqrt(weights + 1e-3) * weights + weights,
        ),
        *(gradients[0], -x, x[:, :2], np.pad(x, ((0, 0), (2, 0)), constant_values=1)),
        *(jax.lax.lgamma(x), jax.lax.erf(x), np.take_along_axis(x, np.argsort(-abs(x)), 1)),
    ]
    results = kiln.compile(OLDER_OPERATIONS, signature="first")(x, i)
    assert_same(list(results), [np.asarray(each, "f") for each in expected], 2e-4)


def function(body, type="tensor<2xf32>"):
    return f"func.func @main(%x: {type}) -> {type} {{\n{body}\nreturn %y : {type}\n}}".encode()


def doubling(depth):
    call = "%{} = func.call @f{}(%{}) : (tensor<2xf32>) -> tensor<2xf32>\n"
    bodies = [call.format("z", i + 1, "x") + call.format("y", i + 1, "z") for i in range(depth)]
    functions = [function(body).replace(b"@main", b"private @f%d" % i) for i, body in enumerate([*bodies, NEGATE])]
    return b"\n".join([function(call.format("y", 0, "x")), *functions])


NEGATE, UNARY = "%y = stablehlo.negate %x : tensor<2xf32>", "(%x) : (tensor<2xf32>) -> tensor<2xf32>"
REFUSED = {
    "line 2: .*'stablehlo.negat'": (kiln.ModelError, function(NEGATE.replace("negate", "negat"))),
    "line 3: .*different type": (kiln.ModelError, function(NEGATE).replace(b"%y : tensor<2x", b"%y : tensor<3x")),
    "has no public function": (kiln.ModelError, b"module {}"),
    r"\(stablehlo.custom_call @system, at line 2\) is not supported": (
        kiln.UnsupportedError,
        function(f"%y = stablehlo.custom_call @system{UNARY}"),
    ),
    r"@lapack_sgetrf_ffi.*Compile the jitted function": (
        kiln.UnsupportedError,
        function(f"%y = stablehlo.custom_call @lapack_sgetrf_ffi{UNARY}"),
    ),
    r"\(tosa.abs, at line 2\) is not supported": (kiln.UnsupportedError, function(f'%y = "tosa.abs"{UNARY}')),
    r"tensor<\*xf32>, which is not supported": (
        kiln.UnsupportedError,
        function(f'%y = "a.b"{UNARY}'.replace("2x", "*x"), "tensor<*xf32>"),
    ),
    "dialect 'tosa', which is not": (kiln.UnsupportedError, function("%y = tosa.abs %x : tensor<2xf32>")),
    "calls itself": (kiln.UnsupportedError, function(f"%y = func.call @main{UNARY}")),
    "over 1,000,000 operations": (kiln.UnsupportedError, doubling(40)),
    "'w' was left out": (kiln.ModelError, function("%y = stablehlo.constant dense_resource<w> : tensor<2xf32>")),
    "MLIR's parser crashed": (kiln.ModelError, b"#deep = " + b"[" * 1_000_000),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused(message):
    error, content = REFUSED[message]
    with pytest.raises(error, match=message):
        kiln.compile(content)


@pytest.mark.parametrize(("form", "message"), [("exported", "cut off or damaged"), ("portable", "not valid StableHLO")])
def test_a_file_that_is_cut_short(form, message, tmp_path):
    (path := tmp_path / "model").write_bytes(written(form)[:-300])
    with pytest.raises(kiln.ModelError, match=f"model' is .*{message}"):
        kiln.compile(path)
