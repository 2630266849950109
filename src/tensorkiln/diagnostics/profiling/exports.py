"""A profile in the forms that other tools read."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections import Counter
from importlib import resources

from tensorkiln.diagnostics.profiling.profile import DispatchProfile, Profile
from tensorkiln.runtime.artifact.format import Json

_OVERHEAD = "(host overhead)"


def chrome_trace(profile: Profile) -> str:
    """For Perfetto and chrome://tracing. A thread's slice is as long as it worked, and starts with its dispatch."""
    threads = [f"thread {thread}" for thread in range(profile.threads)]
    tracks = ["dispatches", *(["transfers"] if profile.device else threads)]
    events: list[Json] = [
        {"ph": "M", "pid": 0, "tid": track, "name": "thread_name", "args": {"name": name}}
        for track, name in enumerate(tracks)
    ]
    for event in profile.timeline:
        each = profile.dispatches[event.dispatch]
        shared = {"ph": "X", "pid": 0, "name": each.name, "cat": each.kind, "ts": round(event.start * 1e6, 3)}
        details = {"dispatch": each.number, "origins": each.origins, "reads": each.reads, "writes": each.writes}
        events.append(shared | {"tid": 0, "dur": round(event.seconds * 1e6, 3), "args": details})
        for track, busy in enumerate(() if profile.device else event.busy, 1):
            if busy:
                events.append(shared | {"tid": track, "dur": round(min(busy, event.seconds) * 1e6, 3)})
    for is_upload, nbytes, start, seconds in profile.device.transfers if profile.device else ():
        name, times = (
            "upload" if is_upload else "download",
            {"ts": round(start * 1e6, 3), "dur": round(seconds * 1e6, 3)},
        )
        events.append(
            {"ph": "X", "pid": 0, "tid": 1, "name": name, "cat": "transfer", "args": {"bytes": nbytes}} | times
        )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})


def folded_stacks(profile: Profile) -> str:
    """For flamegraph.pl and speedscope: one line for each stack, with its nanoseconds in one run."""
    stacks: Counter[str] = Counter({_OVERHEAD: round(profile.overhead * profile.seconds * 1e9)})
    if device := profile.device:
        for part, seconds in {"(transfers)": device.transfer_seconds, "(launch gaps)": device.gap_seconds}.items():
            stacks[part] = min(round(seconds * 1e9), stacks[_OVERHEAD])
            stacks[_OVERHEAD] -= stacks[part]
    for each in profile.dispatches:
        frames = (re.sub(r"[;\x00-\x1f\x7f-\x9f\u2028\u2029]", "_", frame) for frame in _stack(each))
        stacks[";".join(frames)] += round(each.seconds * 1e9)
    return "".join(f"{stack} {nanoseconds}\n" for stack, nanoseconds in stacks.items() if nanoseconds)


def html_page(profile: Profile, title: str) -> str:
    """One file, whose policy lets it fetch nothing and run no script but its own."""
    files = resources.files(__package__) / "page"
    script = "\n".join((files / f"{part}.js").read_text("utf-8") for part in ("common", "flame", "roofline", "report"))
    data = profile.as_json() | {"title": title, "stacks": list(map(_stack, profile.dispatches))}
    parts = {
        "style": (files / "style.css").read_text("utf-8"),
        "script": script,
        "digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no "<" in it, no name can end the element that holds it.
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], (files / "page.html").read_text("utf-8"))


def _stack(dispatch: DispatchProfile) -> list[str]:
    """Exporters write the path of a node's module into its name."""
    return [*filter(None, dispatch.name.split("/")), dispatch.kind]
