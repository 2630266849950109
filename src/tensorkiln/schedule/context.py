"""What the schedules of a graph and of its bodies share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tensorkiln.dtypes import Array
from tensorkiln.graph import Node, Operator, Tensor
from tensorkiln.host.program import Launch, Stored
from tensorkiln.kernel import Buffer
from tensorkiln.schedule.processor import Processor
from tensorkiln.schedule.storage import HalfStorage
from tensorkiln.targets import Target

if TYPE_CHECKING:
    from tensorkiln.schedule.scheduler import Scheduler

Handler = Callable[["Scheduler", Node], None]


@dataclass
class Context:
    target: Target
    processor: Processor
    #: How to schedule each operator that is no kernel. A handler adds steps, and `provide`s the node's results.
    handlers: Mapping[type[Operator], Handler]
    weights: dict[Buffer, Callable[[], Array]] = field(default_factory=dict)
    #: What the passes have to say of a node, such as why it stayed in float.
    remarks: Mapping[Node, str] = field(default_factory=dict)
    half_storage: HalfStorage | None = None
    #: For the diagnostics: the nodes inside each dispatch, and the tensor in each place.
    nodes: dict[Launch, list[Node]] = field(default_factory=dict)
    tensors: dict[Stored, Tensor] = field(default_factory=dict)
