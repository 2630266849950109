import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import targets
from tensorkiln.diagnostics.profiling.advice import advise
from tensorkiln.diagnostics.profiling.profile import diff_profiles
from tensorkiln.library.cpu.gemm.microkernels import fp32_rate
from tensorkiln.schedule.cpu import CpuProcessor
from tests.diagnostics.planting import network, parse, random, third_turn


@pytest.fixture
def profile():
    model, feeds = network()
    return replace(kiln.compile(model).profile(feeds, seconds=0), interrupted=0.0)


def test_each_dispatch_has_its_nodes_and_its_work(profile):
    first = profile.dispatches[0]
    assert (first.kind, first.origins, first.writes) == ("matmul", ("FIRST", "BIASED", "ACTIVE"), ((8, 64),))
    least = 2 * 8 * 32 * 64 / (100e9 * fp32_rate(targets.host()))
    assert (first.calls, first.flops, first.arithmetic_seconds) == (1, 2 * 8 * 32 * 64, least)
    assert first.bytes >= 4 * (8 * 32 + 32 * 64 + 8 * 64)
    assert all(each.seconds > 0 for each in profile.dispatches)
    assert profile.kernel_seconds + profile.overhead * profile.seconds == pytest.approx(profile.seconds)
    assert [event.dispatch for event in profile.timeline] == [0, 1, 2, 3]
    assert {"reading the model", "generating machine code", "linking"} <= set(profile.startup)


def test_calls_are_counted_in_loops_and_branches():
    model, feeds = network()
    dispatches = kiln.compile(third_turn(model, "SECOND")).profile(feeds, seconds=0).dispatches
    assert [each.calls for each in dispatches if "fault" in each.origins] == [5]

    text = """choice (float[n, 8] x, bool which) => (float[n, 8] y) {
        y = If(which) <then_branch = a () => (float[] p) { p = Softmax(x) },
                       else_branch = b () => (float[] q) { q = LogSoftmax(x) }>
    }"""
    dispatches = kiln.compile(parse(text)).profile({"x": random(4, 8), "which": False}, seconds=0).dispatches
    assert {each.name: each.calls for each in dispatches if each.kind == "softmax"} == {"P": 0, "Q": 1}


def test_a_run_may_be_longer_than_a_page_of_the_journal():
    model, feeds = network()
    third_turn(model, "SECOND").graph.initializer[-2].raw_data = np.int64(5000).tobytes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORKILN_DEBUG", "0")
        profile = kiln.compile(model).profile(feeds, seconds=0)
    assert max(each.calls for each in profile.dispatches) == 5000


def test_a_lookup_is_not_charged_for_its_whole_table():
    model = parse("lookup (int64[n] ids) => (float[n, 8] y) { y = Gather(table, ids) }", table=random(5000, 8))
    (lookup,) = kiln.compile(model).profile({"ids": [1, 2]}, seconds=0).dispatches
    assert lookup.bytes == 2 * 8 + 2 * (2 * 8 * 4)


def test_an_artifact_can_be_profiled_and_is_left_as_it_was(tmp_path):
    model, feeds = network()
    kiln.compile(model).save(tmp_path / "model.kiln")
    loaded = kiln.load(tmp_path / "model.kiln")
    before = loaded(**feeds)
    assert list(loaded.profile(feeds, seconds=0).startup) == ["opening the artifact", "linking"]
    np.testing.assert_array_equal(loaded(**feeds), before)


@pytest.mark.parametrize(("body", "rows"), [("y = Identity(w)", 4), ("y = Softmax(x)", 0)])
def test_every_tool_takes_a_run_with_nothing_to_do(command, tmp_path, body, rows):
    model = parse(f"idle (float[n, 8] x) => (float[] y) {{ {body} }}", w=random(2, 8))
    for tool in (("profile", "--seconds", 0, "--html", tmp_path / "page.html"), ("trace",), ("compare", "--bisect")):
        assert command(*tool, model, "-i", f"x={rows}x8")[0] == 0


def test_a_bad_duration_is_refused():
    model, feeds = network()
    with pytest.raises(kiln.InputError, match="seconds must be"):
        kiln.compile(model).profile(feeds, seconds=float("nan"))


def advice_for(profile, of_precision=False, **changes):
    """For a run of one second in one dispatch, at 80 % of the peak unless the changes say otherwise."""
    figures = {"seconds": 1.0, "idle_seconds": 0.0, "arithmetic_seconds": 0.8, "memory_seconds": 0.1, "tasks": 64}
    dispatch = replace(profile.dispatches[0], **figures | changes)
    kinds = [advice.kind for advice in advise(replace(profile, seconds=1.0, threads=2, dispatches=(dispatch,)))]
    return [kind for kind in kinds if (kind == "narrower arithmetic") == of_precision]


def test_it_says_when_another_precision_would_clearly_gain(profile):
    def gains(target="avx512-vnni", **changes):
        return bool(advice_for(replace(profile, target=target), of_precision=True, **changes))

    assert gains()
    assert gains("aarch64-i8mm")
    assert not gains("aarch64")
    assert not gains(kind="int16 matmul")
    assert not gains(kind="winograd conv")
    assert not gains(arithmetic_seconds=0.2)


def test_findings(profile):
    assert advice_for(profile) == []
    assert advice_for(profile, arithmetic_seconds=0.1, memory_seconds=0.9) == ["memory bound"]
    assert advice_for(profile, arithmetic_seconds=0.1) == ["small or awkward sizes"]
    assert advice_for(profile, arithmetic_seconds=0.2, idle_seconds=0.5, tasks=1) == ["idle threads"]
    assert advice_for(profile, seconds=0.5) == ["host overhead"]
    assert advice_for(replace(profile, interrupted=0.5), arithmetic_seconds=0.1) == ["busy machine"]
    assert profile.findings[0].kind == "debug mode"


@pytest.mark.parametrize(("body", "kind"), [("y = Transpose(x)", "copy"), ("y = Sin(x)", "not fused")])
def test_findings_read_the_remarks_that_the_schedule_writes(profile, body, kind):
    model = kiln.compile(parse(f"one (float[n, 8] x) => (float[] y) {{ {body} }}"))
    (real,) = model.profile({"x": random(4, 8)}, seconds=0).dispatches
    assert advice_for(profile, kind=real.kind, remarks=("reworded",), remark_codes=real.remark_codes) == [kind]


def test_a_generic_kernel_is_a_finding(profile, monkeypatch):
    monkeypatch.setattr(CpuProcessor, "planners", {})
    model, feeds = network()
    real = kiln.compile(model, cache=False).profile(feeds, seconds=0).dispatches[0]
    reworded = {"remarks": ("reworded",), "remark_codes": real.remark_codes}
    assert advice_for(profile, **reworded, arithmetic_seconds=0.01) == ["generic kernel"]


def test_two_profiles_are_matched_however_they_fuse():
    def side(*dispatches):
        return [
            {"name": origins[0], "origins": origins, "kind": "kernel", "calls": 1, "seconds": seconds}
            for origins, seconds in dispatches
        ]

    fused = side((["a", "b", "mask"], 4), (["c", "mask"], 2))
    apart = side((["quantize"], 5), (["a"], 1), (["b", "mask"], 1), (["c", "mask"], 2))
    diffs = [(diff.name, diff.seconds) for diff in diff_profiles(fused, apart)]
    assert diffs == [("quantize", [0, 5]), ("a", [4, 2]), ("c", [2, 2])]


def test_the_command_exports_and_compares(command, tmp_path):
    model, _ = network()
    model.graph.node[0].name = "block/one;two"
    chrome, folded, saved = (tmp_path / name for name in ("trace.json", "stacks.txt", "saved.json"))
    status, text, _ = command("profile", model, "--seconds", 0, "--chrome", chrome, "--folded", folded, "--json")
    document = json.loads(text)
    assert status == 0

    slices = [event for event in json.loads(chrome.read_text())["traceEvents"] if event["ph"] == "X"]
    assert [event["name"] for event in slices if event["tid"] == 0] == [x["name"] for x in document["dispatches"]]
    stacks = dict(line.rsplit(" ", 1) for line in folded.read_text().splitlines())
    assert "block;one_two;matmul" in stacks
    assert sum(map(int, stacks.values())) == pytest.approx(document["seconds"] * 1e9, abs=len(stacks))

    saved.write_text(text)
    for other in (saved, model):
        status, text, _ = command("profile", model, "--seconds", 0, "--against", other)
        assert (status, text.count("NORMED")) == (0, 1)
    for bad in (("--against", chrome), ("--html", tmp_path / "missing" / "page.html")):
        assert command("profile", model, "--seconds", 0, *bad)[0] == 2


@pytest.mark.parametrize("tool", [("profile", "--seconds", 0), ("trace", "--all"), ("compare",)])
def test_names_stay_text_in_the_terminal(command, tool):
    model, _ = network()
    model.graph.node[5].name = "[red]<script>\x1b[2J[/red]"
    status, text, _ = command(*tool, model, "-i", "x=2x32")
    assert status == 0
    assert "[red]<script>\\x1b[2J[/red]" in text


@pytest.mark.skipif(sys.platform != "linux", reason="perf is Linux's")
def test_kernels_have_names_for_perf(monkeypatch):
    (model, feeds), path = network(), Path(f"/tmp/perf-{os.getpid()}.map")
    monkeypatch.setenv("TENSORKILN_PERF_MAP", "1")
    compiled = kiln.compile(model)
    try:
        compiled.run(feeds)
        lines = [line.split(" ", 2) for line in path.read_text().splitlines()]
    finally:
        path.unlink()
    starts = {name: int(start, 16) for start, _, name in lines}
    assert starts["kiln_norm_0 ['NORMED']"] == compiled.specializer.executable.runner.code.address("kiln_norm_0")
    assert any(name.split(".")[0].endswith("_float32") for name in starts), "the tile that the products share"
