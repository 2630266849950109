"""LLVM's code generator, from the text of a module to object code. A worker process runs this file, by its path.

So it imports only llvmlite. No pass runs on the IR first: it arrives vectorised, in SSA form, with its loops rotated
and their invariants hoisted.
"""

from functools import cache

import llvmlite.binding as llvm

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


def generate(
    text: str, machine: tuple[str, str, str, int], exported: dict[str, str] | None, as_assembly: bool
) -> bytes | str:
    """The code, or as a string what is wrong with the module. With `exported`, other functions become internal."""
    generator = _target_machine(*machine)
    # A context of its own takes the module's constants with it.
    with llvm.create_context() as context:
        try:
            module = llvm.parse_assembly(text, context)
        except RuntimeError as error:
            return f"LLVM cannot read a generated module: {error}"
        with module:
            module.data_layout = str(generator.target_data)
            try:
                module.verify()
            except RuntimeError as error:
                return f"LLVM rejects a generated module: {error}"
            if exported is not None:
                _export_only(module, exported)
            return generator.emit_assembly(module).encode() if as_assembly else bytes(generator.emit_object(module))


def _export_only(module: llvm.ModuleRef, new_names: dict[str, str]) -> None:
    for function in module.functions:
        if function.name in new_names:
            function.name = new_names[function.name]
        elif not function.is_declaration:
            function.linkage = "internal"


@cache
def _target_machine(triple: str, cpu: str, features: str, level: int) -> llvm.TargetMachine:
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=level, reloc="pic", codemodel="small"
    )
