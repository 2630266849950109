"""`kiln compile --c-library`, and C programs that use what it writes."""

import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln import targets
from tensorkiln.host.memory import ARENA, MemoryBlock
from tensorkiln.runtime import abi
from tensorkiln.runtime.linking.linker import ALLOWED_IMPORTS, object_platform
from tests.artifacts import models
from tests.artifacts.symbols import global_symbols

pytestmark = pytest.mark.usefixtures("cache_folder")

EXAMPLE = Path(__file__).parents[2] / "examples/c_library/main.c"
STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


@pytest.fixture
def library(tmp_path, command):
    def write(model, *options, status=0):
        onnx.save(model, tmp_path / "m.onnx")
        return command("compile", tmp_path / "m.onnx", "--c-library", tmp_path, *options, status=status)

    return write


def link(folder, source, compiler=("cc",)):
    objects = folder.glob("*.o")
    call(*compiler, *STRICT, f"-I{folder}", source, *objects, "-pthread", "-lm", "-o", folder / "program")
    return folder / "program"


def call(*command, status=0, cwd=None):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, cwd=cwd)
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


def assert_prints_the_reference(printed, length):
    expected = models.reference(models.varied(), models.varied_feeds(length))
    blocks = re.findall(r"(\w+): float32 (.*)\n  first values: (.*)\n  sum of squares: (.*)", printed)
    assert [block[:2] for block in blocks] == [(name, str(list(array.shape))) for name, array in expected.items()]
    for (_, _, first, squares), array in zip(blocks, expected.values(), strict=True):
        np.testing.assert_allclose(np.array(first.split(), float), array.flat[:8], rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(float(squares), np.square(array, dtype=float).sum(), rtol=1e-5)


@needs("cc")
def test_the_example(library, tmp_path):
    library(models.varied())
    program, weights = link(tmp_path, EXAMPLE), tmp_path / "model.weights"
    assert_prints_the_reference(call(program, weights, "1", "24"), 24)
    assert call(program, weights, "5", "64") == call(program, weights, "1", "64")

    damaged = bytearray(weights.read_bytes())
    damaged[5000] ^= 1
    for content in (damaged, damaged[:5000]):
        weights.write_bytes(content)
        assert "is damaged" in call(program, weights, status=1)
    assert "cannot read the weights" in call(program, tmp_path / "absent", status=1)


@pytest.mark.extended
@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_the_example_on_aarch64(library, tmp_path):
    library(models.varied(), "--target", "aarch64-dotprod")
    program = link(tmp_path, EXAMPLE, ["aarch64-linux-gnu-gcc", "-static"])
    assert_prints_the_reference(call("qemu-aarch64", program, tmp_path / "model.weights", "3", "24"), 24)
    assert "lacks dotprod" in call("qemu-aarch64", "-cpu", "cortex-a53", program, tmp_path / "model.weights", status=1)


@pytest.mark.extended
@needs("cc", "qemu-x86_64")
@pytest.mark.skipif(targets.host().architecture != "x86-64", reason="needs an x86-64 C compiler")
def test_a_cpu_that_is_too_old_gets_an_error(library, tmp_path):
    library(models.dense(), "--target", "avx2")
    run = [link(tmp_path, EXAMPLE), tmp_path / "model.weights"]
    assert "y: float32 [1, 6]" in call("qemu-x86_64", "-cpu", "Haswell", *run)
    assert "compiled for avx2, but this CPU lacks avx" in call("qemu-x86_64", "-cpu", "Nehalem", *run, status=1)


TWO_MODELS = r"""
#include "dense.h"
#include "lookup.h"

int main(void) {
    kiln_error error;
    static float x[50000 * 8];
    int64_t ids[] = {2, 0, 7};
    kiln_tensor rows = {x, {0, 8}, 0}, y = {0}, index = {ids, {2}, 0}, found = {0};
    for (int opening = 0; opening < 3; opening++) {
        kiln_model *dense = kiln_open(dense_program(), "dense.weights", 4, &error);
        for (rows.shape[0] = 0; rows.shape[0] <= 50000; rows.shape[0] += 25000)
            if (!kiln_run(dense, &rows, &y, &error) || y.shape[0] != rows.shape[0]) return 1;
        rows.shape[1] = 7;
        if (!kiln_run(dense, &rows, &y, &error) && !opening) puts(error.message);
        rows.shape[1] = 8;
        kiln_close(dense);
    }
    if (!kiln_open(lookup_program(), "dense.weights", 1, &error)) puts(error.message);
    kiln_model *lookup = kiln_open(lookup_program(), "lookup.weights", 1, &error);
    index.shape[0] = 3;
    if (!kiln_run(lookup, &index, &found, &error)) puts(error.message);
    index.shape[0] = 2;
    if (kiln_run(lookup, &index, &found, &error)) printf("%g %g\n", ((float *)found.data)[0], ((float *)found.data)[1]);
    puts(lookup_program()->outputs[0].name);
    kiln_close(lookup);
    free(y.data), free(found.data);
    return 0;
}
"""


@needs("cc")
def test_two_models_in_one_program_and_their_errors(library, tmp_path):
    lookup = models.parse("(int64[n] ids) => (float[n] y) { y = Gather(table, ids) }", table=np.float32([5, 6, 8]))
    awkward = 'é "*/ %s \\ ??/'
    lookup.graph.output[0].name = lookup.graph.node[0].output[0] = lookup.graph.node[0].name = awkward
    library(lookup, "--name", "lookup")
    library(models.dense(), "--name", "dense")
    (tmp_path / "main.c").write_text(TWO_MODELS)
    shape, mismatch, index, values, name = call(link(tmp_path, tmp_path / "main.c"), cwd=tmp_path).splitlines()
    assert shape == "input 'x' has shape (75000, 7), but the model takes (batch, 8)."
    assert "is not the file that was written with this header" in mismatch
    assert index.startswith(f"Node '{awkward}'")
    assert " 7" in index
    assert (values, name) == ("8 5", awkward)


def program_of(folder, body):
    """A program that has opened the model with `threads=0`, or with as many as its first argument says."""
    (folder / "main.c").write_text(f"""
        #include "model.h"
        int main(int count, char **arguments) {{
            kiln_model *model = kiln_open(model_program(), "model.weights", count > 1 ? atoi(arguments[1]) : 0, NULL);
            kiln_tensor outputs[MODEL_OUTPUTS] = {{{{0}}}};
            (void)outputs;
            {body}
            kiln_close(model);
            return 0;
        }}
    """)
    return link(folder, folder / "main.c")


@needs("cc")
def test_closing_ends_workers_that_are_still_waking(library, tmp_path):
    library(models.dense())
    body = """
        static float x[20000 * 8];
        kiln_tensor input = {x, {20000, 8}, 0};
        for (int turn = 0; turn < 300; turn++) {
            for (int call = 0; call < turn % 3; call++)
                if (!kiln_run(model, &input, outputs, NULL)) return 1;
            kiln_close(model);
            model = kiln_open(model_program(), "model.weights", 2 + turn % 7, NULL);
        }
    """
    call(program_of(tmp_path, body), cwd=tmp_path)


NOISE = "() => (float[1] y, float[1] z) { y = RandomNormal <shape = [1], seed = 1.0> () z = RandomNormalLike (y) }"


@needs("cc")
def test_python_and_c_fill_the_same_fields(library, tmp_path):
    library(models.parse(NOISE))
    body = f"""
        if (!model->context[KILN_FIELD_ENTROPY] || !kiln_run(model, NULL, outputs, NULL)) return 1;
        for (int slot = 0; slot < {abi.Field.OUTCOME}; slot++) if (model->context[slot]) printf("%d ", slot);
    """
    in_c = set(map(int, call(program_of(tmp_path, body), "2", cwd=tmp_path).split()))
    context = kiln.compile(models.parse(NOISE), device="cpu", threads=2).specializer.executable.runner._take_context()
    in_python = {slot for slot in range(abi.Field.OUTCOME) if context.words[slot]}
    assert in_c == {abi.Field.VERSION, *abi.REQUIRED_FIELDS}
    assert in_python - {abi.Field.POLL, abi.Field.GUARD} == in_c


@needs("cc")
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_random_numbers_in_c(library, tmp_path):
    library(models.parse(NOISE))
    body = r"""
        for (int number = 0; number < 3; number++) {
            if (number == 2) fflush(stdout), fork();
            if (!kiln_run(model, NULL, outputs, NULL)) return 1;
            printf("%.9g %.9g\n", *(float *)outputs[0].data, *(float *)outputs[1].data);
        }
    """
    program, model = program_of(tmp_path, body), kiln.compile(models.parse(NOISE), device="cpu")
    seeded, unseeded = np.float32([call(program, "1", cwd=tmp_path).split() for _ in range(2)]).reshape(8, 2).T
    first, second, third = (model()[0].item() for _ in range(3))
    assert seeded.tolist() == [first, second, third, third] * 2
    assert len(set(unseeded)) == 8


@needs("cc")
def test_c_gives_back_the_memory_of_a_large_call(library, tmp_path):
    library(models.parse("(float[n] x) => (float[n] y) { s = CumSum(x, axis) y = CumSum(s, axis) }", axis=np.int64(0)))
    body = f"""
        static float x[1 << 20];
        for (int number = 0; number <= 2 * {abi.TRIM_FIRST_PERIOD}; number++) {{
            kiln_tensor input = {{x, {{number ? 16 : 1 << 20}}, 0}};
            if (!kiln_run(model, &input, outputs, NULL)) return 1;
            printf("%d ", (int)model->context[{ARENA + MemoryBlock.CAPACITY}]);
        }}
    """
    first, *_, last = map(int, call(program_of(tmp_path, body), cwd=tmp_path).split())
    assert (first, last) == (4 << 20, 64)


@needs("cc")
@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses the write")
def test_c_refuses_overlapping_tensors_and_rewritten_weights(library, tmp_path):
    library(models.dense())
    body = """
        static float x[16];
        kiln_error error;
        kiln_tensor input = {x, {1, 8}, 0}, inside = {x + 7, {0}, 24}, behind = {x + 8, {0}, 24};
        if (kiln_run(model, &input, &inside, &error) || !kiln_run(model, &input, &behind, NULL)) return 1;
        puts(error.message);
        if (rename("model.weights", "moved") || !kiln_run(model, &input, &behind, NULL)) return 2;
        FILE *file = fopen("moved", arguments[2]);
        fputc(1, file), fclose(file);
        if (kiln_run(model, &input, &behind, &error)) return 3;
        puts(error.message);
    """
    program, weights = program_of(tmp_path, body), (tmp_path / "model.weights").read_bytes()
    for mode in ("w", "r+"):
        (tmp_path / "model.weights").write_bytes(weights)
        os.utime(tmp_path / "model.weights", (0, 0))
        overlap, rewritten = call(program, "1", mode, cwd=tmp_path).splitlines()
        assert overlap == "output 'y' overlaps an input."
        assert "written to while the model was open" in rewritten


@needs("cc", "taskset")
def test_c_counts_cores_as_python_does(library, tmp_path):
    from tensorkiln.runtime.system import linux

    library(models.dense())
    body = """
        const char *root = count > 2 ? arguments[2] : "";
        printf("%d ", (int)model->context[KILN_FIELD_THREADS]);
        printf("%d %d", kiln_physical_cores(root), kiln_within_quota(99, root));
    """
    program, allowed = program_of(tmp_path, body), os.sched_getaffinity(0)
    assert call("taskset", "-c", str(min(allowed)), program, cwd=tmp_path).split()[0] == "1"
    siblings = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n & ~1}-{n | 1}" for n in allowed}
    version_2 = {
        "proc/self/cgroup": "0::/a/b",
        "sys/fs/cgroup/a/b/cpu.max": "max 100",
        "sys/fs/cgroup/a/cpu.max": "250 100",
    }
    version_1 = {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100"}
    in_container = version_1 | {"proc/self/cgroup": "5:cpuset:/\n4:cpu,cpuacct:/docker/1"}
    for number, (files, quota) in enumerate([(siblings, 99), (version_2, 3), (version_1, 2), (in_container, 2)]):
        root = tmp_path / str(number)
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text + "\n")
        counts = list(map(int, call(program, "0", root, cwd=tmp_path).split()))
        assert counts == [linux.usable_cores(), linux.physical_cores_among(allowed, root), quota]
        assert quota == math.ceil(linux.cgroup_quota(root) or 99)


@pytest.mark.parametrize(
    "name", ["avx512-vnni", "avx2-vnni-windows", "x86-64-macos", "aarch64-windows", "aarch64-macos"]
)
def test_one_object_that_exports_only_its_own_names(library, tmp_path, name):
    library(models.dense(), "--target", name)
    target = targets.named(name)
    image = (tmp_path / ("model.obj" if target.system == "windows" else "model.o")).read_bytes()
    defined, needed = global_symbols(image)
    assert object_platform(image) == (target.architecture, target.system)
    assert defined == set(re.findall(r"model_\w+_kiln_\w+", (tmp_path / "model.h").read_text()))
    assert needed <= ALLOWED_IMPORTS


def test_what_a_c_library_cannot_be(library, tmp_path):
    assert "one target" in library(models.dense(), "--target", "avx2,avx512", status=2).err
    assert "C identifier" in library(models.dense(), "--name", "my-model", status=2).err
    assert not list(tmp_path.glob("model.*"))
