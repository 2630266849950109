"""Options of a session and of a run. Most have no meaning here: they keep their values, and do nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from tensorkiln.ort.environment import check_providers

if TYPE_CHECKING:
    from tensorkiln.ort.values import OrtValue


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


@dataclass(eq=False, slots=True)
class _Options:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} has no entry for the key {key!r}.")
        return self._entries[key]


@dataclass(eq=False, slots=True)
class SessionOptions(_Options):
    #: How many threads a run may use. 0 uses the cores that the process may use.
    intra_op_num_threads: int = 0
    #: Where to write an ONNX model that computes the same.
    optimized_model_filepath: str = ""
    #: Whether to record each run, for `end_profiling` to write to a file whose name starts with the prefix.
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    # What the methods below have set, for the session to read. ONNX Runtime has no such attributes.
    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    initializers: dict[str, OrtValue] = field(default_factory=dict)
    external_files: dict[str, bytes] = field(default_factory=dict)
    _has_providers: bool = False

    @property
    def external_folder(self) -> str:
        """Where the external data of a model that is given as bytes lie."""
        return self._entries.get("session.model_external_initializers_file_folder_path", "")

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self.sizes_by_denotation[denotation.upper()] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self.initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        self.initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self.external_files[name] = bytes(buffer)[:length]

    def add_provider(self, provider_name: str, provider_options: Mapping[str, str]) -> None:
        check_providers([provider_name], None)
        self._has_providers = True

    def add_provider_for_devices(self, ep_devices: Sequence[object], provider_options: Mapping[str, str]) -> None:
        self._has_providers = True

    def set_provider_selection_policy(self, policy: object) -> None:
        self._has_providers = True

    set_provider_selection_policy_delegate = set_provider_selection_policy

    def has_providers(self) -> bool:
        return self._has_providers

    def register_custom_ops_library(self, path: str) -> None:
        """The library is not loaded. A model that needs one of its operators is refused, with the operator's name."""


@dataclass(eq=False, slots=True)
class RunOptions(_Options):
    #: Ends the runs that have these options, with an error. Another thread may set it.
    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)
