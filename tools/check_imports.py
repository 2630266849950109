"""Fails on an import cycle, on a use of another module's private name, and on a use of PyTorch's private interface
outside `torch_internals`. Imports inside functions count too."""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import grimp

SOURCE = Path(__file__).parents[1] / "src"
#: Polynomials hold quotients and quotients hold polynomials.
MAY_HAVE_CYCLES = "tensorkiln.sizes"
TORCH_INTERNALS = SOURCE / "tensorkiln" / "torch_internals"
#: An operator of ATen's may begin with an underscore, and so do two public things of Python's own.
NOT_PYTORCH_INTERNALS = ("aten", "torch.ops.aten", "sys", "os")


def cycles() -> Iterator[str]:
    graph = grimp.build_graph("tensorkiln", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in sorted(graph.modules)}
    imports = {module: imported for module, imported in imports.items() if not module.startswith(MAY_HAVE_CYCLES)}
    while True:
        try:
            return graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            imports[cycle[0]].remove(cycle[1])
            yield "an import cycle: " + " -> ".join(cycle)


def is_private(name: str) -> bool:
    """A named tuple's public methods start with an underscore too."""
    return (
        name.startswith("_") and not name.startswith("__") and name not in ("_asdict", "_fields", "_make", "_replace")
    )


def is_own(owner: ast.expr) -> bool:
    return ast.unparse(owner) in ("self", "cls", "super()")


def defined_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(attr=name, value=owner, ctx=ast.Store()) if is_own(owner):
                yield name


def private_uses() -> Iterator[str]:
    """An attribute that no module of ours defines is another library's."""
    trees = {path: ast.parse(path.read_bytes()) for path in sorted(SOURCE.rglob("*.py"))}
    defined = {path: set(filter(is_private, defined_names(tree))) for path, tree in trees.items()}
    ours = set().union(*defined.values())
    for path, tree in trees.items():
        for node in ast.walk(tree):
            match node:
                case ast.ImportFrom(module=str(module), names=names) if module.startswith("tensorkiln"):
                    used = {each.name for each in names} & ours
                case ast.Attribute(attr=name, value=owner) if not is_own(owner) and TORCH_INTERNALS not in path.parents:
                    used = {name} & ours - defined[path]
                case _:
                    continue
            yield from (f"{path}:{node.lineno}: {name} is private to another module" for name in used)


def pytorch_internals(tree: ast.AST, *, is_for_pytorch: bool) -> Iterator[tuple[int, str]]:
    """Types are not known here, so in a module for PyTorch, every private attribute that is not its own counts."""
    own = set(defined_names(tree))
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                paths = [each.name for each in names if each.name.startswith("torch.")]
            case ast.ImportFrom(module=str(module), names=names) if module.partition(".")[0] == "torch":
                paths = [f"{module}.{each.name}" for each in names]
            case (
                ast.Attribute(attr=name, value=owner)
                | ast.Call(func=ast.Name("getattr" | "setattr" | "hasattr"), args=[owner, ast.Constant(str(name)), *_])
            ) if name not in own and not is_own(owner) and ast.unparse(owner) not in NOT_PYTORCH_INTERNALS:
                paths = [name] if is_for_pytorch or ast.unparse(owner).partition(".")[0] == "torch" else []
            case _:
                continue
        yield from ((node.lineno, path) for path in paths if any(map(is_private, path.split("."))))


def stray_pytorch_internals() -> Iterator[str]:
    for path in sorted(SOURCE.rglob("*.py")):
        text = path.read_text(encoding="utf-8")
        if TORCH_INTERNALS not in path.parents and re.search(r"^\s*(import|from) (tensorkiln\.)?torch", text, re.M):
            for line, name in pytorch_internals(
                ast.parse(text), is_for_pytorch="torch" in str(path.relative_to(SOURCE))
            ):
                yield f"{path}:{line}: {name} is private to PyTorch, so its use belongs in {TORCH_INTERNALS.name}/"


if __name__ == "__main__":
    sys.exit("\n".join([*cycles(), *private_uses(), *stray_pytorch_internals()]) or None)
