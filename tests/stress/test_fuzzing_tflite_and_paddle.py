"""Damaged TFLite and Paddle files give a clear error or a result."""

import contextlib
import random
from collections import Counter

import pytest

import tensorkiln as kiln
from tensorkiln.frontends.paddle.program import check_weights, read_program, weight_shapes
from tests.frontends.paddle.handmade import PROGRAM, WEIGHTS
from tests.frontends.tflite import cases, programs, quantized
from tests.stress.amounts import amounts, check_each, ending_a_hang, seeds
from tests.stress.mutations import damaged_bytes
from tests.stress.test_fuzzing import bounded_memory, outcome  # noqa: F401
from tests.stress.tflite_mutations import damaged_tflite

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@amounts(300, 12_000)
def test_a_damaged_tflite_file_runs_or_is_refused(count, record_property):
    graphs = [(case.graph(), case.inputs) for case in (*cases.CASES, cases.MEDIAPIPE, cases.SORT)]
    graphs += [make()[:2] for make in programs.PROGRAMS] * 4 + quantized.examples() * 3
    originals, outcomes = [(graph.file(), inputs) for graph, inputs in graphs], Counter()

    def check(seed):
        rng = random.Random(seed)
        file, inputs = rng.choice(originals)
        source = damaged_tflite(file, rng) if seed % 3 else damaged_bytes(file, rng)
        outcomes[outcome(source, {f"x{place}": x for place, x in enumerate(inputs)})] += 1

    check_each(check, seeds(count))
    for name, times in outcomes.most_common():
        record_property(name, times)
    assert min(outcomes["ran"], outcomes["ModelError"]) > count / 10


@amounts(1000, 30_000)
def test_paddles_damaged_files_are_read_or_refused(count, record_property):
    accepted = []

    def check(seed):
        files = [PROGRAM, WEIGHTS]
        files[seed % 2] = damaged_bytes(files[seed % 2], random.Random(seed))
        with contextlib.suppress(kiln.ModelError), ending_a_hang(2):
            check_weights(read_program(files[0], "it").parameters, weight_shapes(files[1], "it"), "it")
            accepted.append(len(files[1]))

    check_each(check, seeds(count))
    record_property("files", count)
    assert set(accepted) == {len(WEIGHTS)}
