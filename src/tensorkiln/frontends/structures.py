"""Pytrees of lists, tuples and dicts, for the arguments and the results of a traced function.

A template is such a tree with a `Port` in the place of each tensor. It needs no framework, so neither does a pickle.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.errors import InputError
from tensorkiln.runtime.io import listed


@dataclass(frozen=True)
class Port:
    name: str


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_leaves(change, child) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        children = [map_leaves(change, child) for child in tree]
        if hasattr(tree, "_fields"):
            return type(tree)(*children)
        return children if isinstance(tree, list) else tuple(children)
    return change(tree)


def named_leaves(tree: Any, root: str = "") -> list[tuple[str, Any]]:
    """Each leaf under its path, as in "past.0.key". What has no name of its own is "output", "output_0" and so on."""
    fields = tree._asdict() if hasattr(tree, "_asdict") else tree
    if not isinstance(fields, Mapping | list | tuple):
        return [(f"output_{root}" if root[:1].isdigit() else root or "output", tree)]
    children = fields.items() if isinstance(fields, Mapping) else enumerate(fields)
    return [pair for key, child in children for pair in named_leaves(child, f"{root}.{key}".removeprefix("."))]


def distinct_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    used, result = set(taken), []
    for name in names:
        numbered = (f"{name}_{number}" if number else name for number in range(len(used) + 1))
        result.append(next(each for each in numbered if each not in used))
        used.add(result[-1])
    return result


def with_ports(tree: Any, names: Iterable[str], is_tensor: Callable[[Any], bool] = lambda x: x is not None) -> Any:
    """The template of a tree, whose tensors take these names in turn."""
    remaining = iter(names)
    return map_leaves(lambda leaf: Port(next(remaining)) if is_tensor(leaf) else leaf, tree)


def filled(template: Any, values: Mapping[str, Any]) -> Any:
    return map_leaves(lambda leaf: values[leaf.name] if isinstance(leaf, Port) else leaf, template)


def ports_in(template: Any) -> list[str]:
    return [leaf.name for _, leaf in named_leaves(template) if isinstance(leaf, Port)]


def values_for(template: Any, tree: Any, path: str = "") -> dict[str, Any]:
    """What a tree has in the places of a template's ports. All else must be equal."""
    if isinstance(template, Port):
        return {template.name: tree}
    if isinstance(template, dict):
        if not isinstance(tree, Mapping) or tree.keys() != template.keys():
            raise InputError(f"{path or 'the input'} must be a dict with the keys {listed(template)}.")
        pairs = [(template[key], tree[key], f"{path}[{key!r}]" if path else str(key)) for key in template]
    elif isinstance(template, list | tuple):
        if not isinstance(tree, list | tuple) or len(tree) != len(template):
            raise InputError(f"{path or 'the input'} must be a list or a tuple of {len(template)} values.")
        pairs = [(*pair, f"{path}[{index}]") for index, pair in enumerate(zip(template, tree, strict=True))]
    elif type(tree) is not type(template) or tree != template:
        raise InputError(f"{path} is {tree!r}, but the model was compiled for {template!r}.")
    else:
        return {}
    return {name: value for pair in pairs for name, value in values_for(*pair).items()}


class NestedConvention:
    """Takes the function's own arguments, or else the inputs one by one. Gives arrays, in the function's structure."""

    def __init__(self, arguments: dict[str, Any], results: Any) -> None:
        self._arguments, self._results, self._ports = arguments, results, ports_in(arguments)

    def feeds(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        count = len(positional) + len(named)
        if (given := _bound(list(self._arguments), positional, named)) and count == len(self._arguments):
            return values_for(self._arguments, given)
        if (given := _bound(self._ports, positional, named)) is not None and count == len(self._ports):
            return given
        raise InputError(f"the model was compiled for the arguments {listed(self._arguments)}, and needs them all.")

    def call(self, run: Callable[[dict[str, Any]], dict[str, Any]], feeds: dict[str, Any]) -> Any:
        return filled(self._results, run(feeds))


def _bound(names: Sequence[str], positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any] | None:
    bound = {**dict(zip(names, positional, strict=False)), **named}
    return bound if bound.keys() == set(names) else None
