"""int16 and bf16 on real models, and how finely those models are cut for many cores."""

import pytest

import tensorkiln as kiln
from benchmarks.workloads import WORKLOADS
from tensorkiln import targets
from tensorkiln.diagnostics.benchmark import worst_error

pytestmark = pytest.mark.large


@pytest.mark.skipif(targets.host().architecture != "x86-64", reason="int16 needs x86")
@pytest.mark.parametrize(
    "name", ["minilm-128", "vit", "wav2vec2", "whisper-encoder", "conformer", "distilgpt2", "resnet50", "piper"]
)
def test_int16_has_under_half_of_bf16s_error(name):
    path, feeds = WORKLOADS[name].path(), WORKLOADS[name].feeds()
    exact, int16, bf16 = (
        kiln.compile(path, precision=each, cache=False).run(feeds) for each in (None, "int16", "bf16")
    )
    assert 2 * worst_error(int16, exact) < worst_error(bf16, exact) < 0.1


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_voice_keeps_its_length(precision):
    path, feeds = WORKLOADS["piper"].path(), WORKLOADS["piper"].feeds()
    exact, reduced = (kiln.compile(path, precision=each, cache=False).run(feeds) for each in (None, precision))
    assert reduced["output"].shape == exact["output"].shape


@pytest.mark.parametrize("precision", [None, "int16", "bf16"])
@pytest.mark.parametrize("name", ["minilm-16", "minilm-128", "resnet50"])
def test_each_heavy_dispatch_has_two_tasks_for_each_of_sixteen_threads(name, precision):
    model = kiln.compile(WORKLOADS[name].path(), precision=precision, threads=16, cache=False)
    dispatches = model.profile(WORKLOADS[name].feeds(), seconds=0).dispatches
    work = sum(each.flops for each in dispatches)
    assert [(each.name, each.tasks) for each in dispatches if each.flops > work / 100 and each.tasks < 32] == []
