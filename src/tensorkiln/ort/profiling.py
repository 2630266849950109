"""The trace that `enable_profiling` asks for: Chrome's trace events, laid out as ONNX Runtime's tools read them.

Each "Node" event is one dispatch. It bears the name of the source node that does its main work, and lists the others.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from tensorkiln.diagnostics.naming import principal_node
from tensorkiln.dtypes import Array
from tensorkiln.ort.environment import PROVIDER
from tensorkiln.runtime.abi import TimingRecord
from tensorkiln.runtime.artifact.program import DispatchInfo

#: ONNX Runtime's limit too.
_MAX_EVENTS = 1_000_000


class SessionTrace:
    """Times are those of `time.time_ns`."""

    def __init__(self, prefix: str) -> None:
        self.start = time.time_ns()
        self._path = f"{prefix}_{datetime.now().strftime('%Y-%m-%d_%H-%M-%S_%f')[:-3]}.json"
        self._events: list[dict[str, Any]] = []
        self.is_open = True

    def add_span(self, name: str, start: int) -> None:
        """Something that the session began then, and has just finished."""
        self._add("Session", name, start, time.time_ns() - start, {})

    def add_run(self, start: int, entries: Array, dispatches: Sequence[DispatchInfo]) -> None:
        """The timing log has a clock of its own, so its first dispatch is put at the start of the run."""
        self.add_span("model_run", start)
        rows = [row for row in entries.tolist() if row[TimingRecord.START]]
        for row in rows:
            dispatch, begun = dispatches[row[TimingRecord.DISPATCH]], row[TimingRecord.START]
            details = {
                "op_name": dispatch["kind"],
                "provider": PROVIDER,
                "node_index": str(row[TimingRecord.DISPATCH]),
                "nodes": list(dispatch["origins"]),
                "flops": row[TimingRecord.FLOPS],
                "bytes": row[TimingRecord.BYTES],
            }
            name, offset = f"{principal_node(dispatch)}_kernel_time", begun - rows[0][TimingRecord.START]
            self._add("Node", name, start + offset, row[TimingRecord.END] - begun, details)

    def close(self) -> str:
        """Writes the file, and gives its path. Only the first call does."""
        if not self.is_open:
            return ""
        self.is_open = False
        Path(self._path).write_text("[\n" + ",\n".join(map(json.dumps, self._events)) + "\n]\n")
        self._events.clear()
        return self._path

    def _add(self, category: str, name: str, start: int, duration: int, details: dict[str, Any]) -> None:
        if len(self._events) < _MAX_EVENTS:
            times = {"ts": (start - self.start) // 1000, "dur": round(duration / 1000)}
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self._events.append({"cat": category, "name": name, "ph": "X", **place, **times, "args": details})
