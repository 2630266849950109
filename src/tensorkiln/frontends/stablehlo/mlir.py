"""Parses MLIR with jaxlib's bindings, and gives it as plain data. No other module knows those bindings.

MLIR's parser trusts its input, and may abort or hang on a damaged file. So this is also the handler of a worker
process: it imports nothing of Tensorkiln, and `marshal` can carry all that it returns.
"""

from __future__ import annotations

import faulthandler
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

#: A worker may have so much memory and time, and more for each byte of the file.
_MEMORY, _MEMORY_PER_BYTE = 1 << 30, 16
_SECONDS, _SECONDS_PER_BYTE = 20, 1e-6

_PORTABLE = rb"ML\xefR.StableHLO_v"
_DIMENSION_NUMBERS = {
    "conv": stablehlo.ConvDimensionNumbers,
    "dot": stablehlo.DotDimensionNumbers,
    "gather": stablehlo.GatherDimensionNumbers,
    "scatter": stablehlo.ScatterDimensionNumbers,
}
#: The first name in a location that is no file's. One that ends in a colon is an operation's type.
_SCOPE = re.compile(r'[(\[ ]"((?:[^"\\]|\\.)*[^":\\])"(?!:\d)')
_PLACE = re.compile(r'"([^"]*)":(\d+):')


def parse_guarded(pieces: Sequence[bytes], native: Sequence[str]) -> Any:
    """`parse`, in a process that ends if it takes too much memory or time. `marshal` limits the size of a piece."""
    content = b"".join(pieces)
    if sys.platform == "linux":
        import resource

        most, wanted = resource.getrlimit(resource.RLIMIT_DATA)[1], _MEMORY + _MEMORY_PER_BYTE * len(content)
        resource.setrlimit(resource.RLIMIT_DATA, (wanted if most < 0 else min(wanted, most), most))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.dump_traceback_later(_SECONDS + _SECONDS_PER_BYTE * len(content), exit=True)
    try:
        return parse(content, native)
    finally:
        faulthandler.cancel_dump_traceback_later()


def parse(content: bytes, native: Sequence[str]) -> Any:
    """The functions, the scopes and the places of a module; or, as a string, why it is none.

    It may be text, bytecode or a portable artifact. jaxlib expands the operations of CHLO that are not `native`.
    """
    context, problems = _new_context(), list[str]()

    def note(diagnostic: Any) -> bool:
        line = _PLACE.search(str(diagnostic.location))
        problems.append(f"line {line[2]}: {diagnostic.message}" if line and line[2] != "0" else diagnostic.message)
        return True

    with context, ir.Location.unknown(), context.attach_diagnostic_handler(note):
        try:
            if re.match(_PORTABLE, content, re.DOTALL):
                module = stablehlo.deserialize_portable_artifact(context, content)
                module.operation.verify()
            else:
                module = ir.Module.parse(content)
            _legalize(module, native)
            return _Description(module).whole()
        except ir.MLIRError as error:
            for diagnostic in error.error_diagnostics:
                note(diagnostic)
            return problems[0] if problems else error.message
        except (ValueError, RecursionError) as error:
            return problems[0] if problems else str(error)


def _new_context() -> Any:
    registry, context = ir.DialectRegistry(), ir.Context()
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True
    for register in stablehlo.register_dialect, chlo.register_dialect, sdy.register_dialect, mhlo.register_mhlo_dialect:
        register(context)
    return context


def _operations(parent: Any) -> Iterator[Any]:
    for region in parent.regions:
        for block in region.blocks:
            for view in block.operations:
                yield view.operation
                yield from _operations(view.operation)


def _legalize(module: Any, native: Sequence[str]) -> None:
    found = [each for each in _operations(module.operation) if each.name.startswith("chlo.")]
    if all(each.name in native for each in found):
        return
    # The pass would expand those too, for which Tensorkiln has kernels. It leaves a custom call alone.
    for old in found:
        if old.name in native:
            attributes = {name: old.attributes[name] for name in old.attributes}
            attributes["call_target_name"] = ir.StringAttr.get(old.name)
            types, place = [result.type for result in old.results], ir.InsertionPoint(old)
            new = ir.Operation.create(
                "stablehlo.custom_call", types, list(old.operands), attributes, loc=old.location, ip=place
            )
            for before, after in zip(old.results, new.results, strict=True):
                before.replace_all_uses_with(after)
            old.erase()
    stablehlo.register_stablehlo_passes()
    passes = "builtin.module(func.func(chlo-legalize-to-stablehlo, shape-legalize-to-stablehlo))"
    passmanager.PassManager.parse(passes).run(module.operation)


class _Description:
    """Values and locations become numbers, and types their text. `module.py` gives the tuples their names."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._values: dict[Any, int] = {}
        self._locations: dict[tuple[str, str], int] = {}

    def whole(self) -> tuple[Any, ...]:
        functions = {}
        for function in _functions(self._module):
            attributes = self._attributes(function)
            if function.regions[0].blocks:
                block = function.regions[0].blocks[0]
                names = [_scope_and_place(argument.location)[0] for argument in block.arguments]
                functions[attributes["sym_name"]] = self._block(function.regions[0]), names, attributes
        return functions, [scope for scope, _ in self._locations], [place for _, place in self._locations]

    def _number(self, value: Any) -> int:
        return self._values.setdefault(value, len(self._values))

    def _block(self, region: Any) -> tuple[Any, ...]:
        if len(region.blocks) != 1 or not region.blocks[0].operations:
            raise ValueError(f"a region has {len(region.blocks)} blocks, but each of StableHLO's has one")
        block = region.blocks[0]
        arguments, types = [self._number(x) for x in block.arguments], [str(x.type) for x in block.arguments]
        *operations, terminator = (self._operation(view.operation) for view in block.operations)
        return arguments, types, operations, terminator[1]

    def _operation(self, operation: Any) -> tuple[Any, ...]:
        return (
            operation.name,
            [self._number(x) for x in operation.operands],
            [self._number(x) for x in operation.results],
            [str(x.type) for x in operation.results],
            self._attributes(operation),
            [self._block(region) for region in operation.regions],
            self._locations.setdefault(_scope_and_place(operation.location), len(self._locations)),
        )

    def _attributes(self, operation: Any) -> dict[str, Any]:
        plain = {}
        for name in operation.attributes:
            try:
                plain[name] = self._attribute(operation.attributes[name])
            except TypeError:  # The bindings have no class for a tensor of complex numbers, but can print it.
                text = operation.get_asm(print_generic_op_form=True, use_local_scope=True)
                found = re.search(rf"\b{re.escape(name)} = (dense<[^>]*> : tensor<[^<]*<\w+>>)", text)
                plain[name] = found and _printed_tensor(found[1])
        return plain

    def _attribute(self, attribute: Any) -> Any:
        """A tensor becomes a pair: its type, and its bytes or the text of its elements."""
        if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.FlatSymbolRefAttr):
            return attribute.value
        if isinstance(attribute, ir.StringAttr):
            return attribute.value_bytes.decode(errors="replace")
        if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
            return list(attribute)
        if isinstance(attribute, ir.ArrayAttr):
            return [self._attribute(element) for element in attribute]
        if isinstance(attribute, ir.DictAttr):
            return {attribute[i].name: self._attribute(attribute[i].attr) for i in range(len(attribute))}
        if isinstance(attribute, ir.DenseElementsAttr):
            with suppress(BufferError):  # Only the types that NumPy has can be read so.
                if not attribute.is_splat:
                    return str(attribute.type), memoryview(cast(Any, attribute)).tobytes()
            return _printed_tensor(str(attribute))
        text = str(attribute)
        if resource := re.fullmatch(r'dense_resource<"?(.*?)"?> : (.*)', text):
            if resource[1] not in self._resources:
                raise ValueError(f"the weight '{resource[1]}' was left out as the file was written")
            return resource[2], self._resources[resource[1]]
        if (numbers := re.match(r"#stablehlo\.(\w+)<", text)) and (kind := _DIMENSION_NUMBERS.get(numbers[1])):
            fields = (name for name, member in vars(kind).items() if isinstance(member, property))
            return {name: getattr(kind(attribute), name) for name in fields}
        return case[1] if (case := re.fullmatch(r"#\w+<\w+ (\w+)>", text)) else text

    @cached_property
    def _resources(self) -> dict[str, bytes]:
        """The bindings can only print them. Four bytes in front of each give its alignment."""
        section = self._module.operation.get_asm().rpartition("\n{-#")[2]
        blobs = re.finditer(r'^\s*"?(.*?)"?: "0x(\w*)"', section, re.MULTILINE)
        return {blob[1]: bytes.fromhex(blob[2][8:]) for blob in blobs}


def _functions(module: Any) -> Iterator[Any]:
    for view in module.body.operations:
        if view.operation.name == "func.func":
            yield view.operation


def _printed_tensor(text: str) -> tuple[str, bytes | str]:
    elements, _, type = text.removeprefix("dense<").partition("> : ")
    return type, bytes.fromhex(elements[3:-1]) if elements.startswith('"0x') else elements


def _scope_and_place(location: Any) -> tuple[str, str]:
    """The name stack, and the innermost line of source. The frames of a traceback have names too."""
    text = str(location)
    scope, place = _SCOPE.search(text.partition("callsite(")[0]), _PLACE.search(text)
    line = "" if not place else f"line {place[2]}" if place[1] == "-" else f"{place[1]}:{place[2]}"
    return scope[1] if scope else "", line
