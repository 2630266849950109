"""An operator's type rule, reference and lowering stand together."""

import importlib
import pkgutil

import pytest

from tensorkiln import ops, targets
from tensorkiln.graph import Operator
from tensorkiln.ops.forms import Folded
from tensorkiln.schedule import new_context

for module in pkgutil.iter_modules(ops.__path__):
    importlib.import_module(f"{ops.__name__}.{module.name}")


def leaves(kind):
    children = [child for child in kind.__subclasses__() if child.__module__.startswith(ops.__name__)]
    return [leaf for child in children for leaf in leaves(child)] if children else [kind]


def overrides(kind, base, *methods):
    return issubclass(kind, base) and all(getattr(kind, method) is not getattr(base, method) for method in methods)


@pytest.mark.parametrize("kind", leaves(Operator), ids=lambda kind: kind.__name__)
def test_an_operator_is_complete(kind):
    assert overrides(kind, Operator, "infer")
    assert overrides(kind, Operator, "reference") or overrides(kind, Operator, "interpret")
    is_the_schedules_own = kind in (ops.Constant, ops.Require, ops.ReadSize, *new_context(targets.host()).handlers)
    assert (
        is_the_schedules_own
        or issubclass(kind, Folded)
        or (
            overrides(kind, ops.View, "source_index")
            if issubclass(kind, ops.View)
            else overrides(kind, ops.Map, "element")
        )
        or overrides(kind, ops.Procedure, "space", "run")
        or overrides(kind, ops.Composite, "expand")
    )
