"""Post-training quantisation: choose layers, calibrate, correct biases, and revert layers until within budget."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tensorkiln.diagnostics.naming import counted
from tensorkiln.errors import InputError
from tensorkiln.frontends.onnx.file.source import LooseModel
from tensorkiln.frontends.onnx.frontend import OnnxFrontend
from tensorkiln.frontends.source import Source
from tensorkiln.passes.precision.cost_model import MIN_SAVING, Arithmetic
from tensorkiln.passes.precision.size_deciders import DECIDES_A_SIZE
from tensorkiln.quantization import gains
from tensorkiln.quantization.accuracy import Budget, Evaluation, OutputErrors
from tensorkiln.quantization.calibration import Calibration, calibrate
from tensorkiln.quantization.float_model import FloatModel
from tensorkiln.quantization.layers import Candidate, LinearLayer, find_candidates
from tensorkiln.quantization.qdq import write_qdq
from tensorkiln.quantization.result import LayerReport, Quantization
from tensorkiln.quantization.samples import Arrays, Run, Samples
from tensorkiln.quantization.sensitivity import InstrumentedModel, shape_deciders

#: Ranking takes a run for each layer and each of so many samples, and one more on the sample that is furthest off.
_RANKING_SAMPLES = 2
#: A full garbage collection takes tenths of a second in a process with PyTorch, which smaller weights do not repay.
_MIN_BYTES_TO_COLLECT = 16 << 20


class Compiled(Protocol):
    def run(self, feeds: Mapping[str, Any]) -> Arrays: ...


class Quantizer:
    def __init__(
        self,
        source: Source,
        samples: Samples,
        budget: Budget,
        compile: Callable[[Source], Compiled],
        progress: Callable[[str], None],
    ) -> None:
        frontend = source.frontend
        assert isinstance(frontend, OnnxFrontend)
        self._samples, self._budget, self._compile_source, self._progress = samples, budget, compile, progress
        # Layers are chosen for the inputs that take longest.
        self._float_model = FloatModel(frontend.model, samples.largest_shapes())
        self._candidates = list(find_candidates(self._float_model))
        # Some files hold their weights in Constant nodes.
        in_nodes = sum(node.ByteSize() for node in self._float_model.nodes)
        self._weight_bytes = in_nodes + sum(x.nbytes for x in self._float_model.weights.values())
        self._calibration = Calibration()
        #: Why each layer that is in float is so.
        self._reasons: dict[LinearLayer, str] = {}
        self._errors: dict[LinearLayer, float] = {}
        self._sensitivities: dict[LinearLayer, float] = {}
        self._float_score: float | None = None

    def quantize(self, original: Compiled, target: Arithmetic) -> Quantization:
        self._float_score = self._budget.score(original)
        if self._float_score is not None and not math.isfinite(self._float_score):
            raise InputError(f"metric gives {self._float_score} for the float model, but must give a finite number.")
        self._reasons = self._size_deciders()
        if self._reasons and not self._layers:
            return self._in_float("the size of an output depends on every layer, which only a metric can judge")
        self._reasons |= gains.reasons_for_float(self._float_model, self._layers, target)
        self._revert_all_if_no_gain(target)
        if self._layers:
            self._progress(f"calibrating on {counted(len(self._samples.calibration), 'sample')}")
            self._calibration = calibrate(self._float_model, self._layers, self._samples.calibration, self._runner)
            self._calibration.avoids_saturation = target.avoids_saturation
            faults = self._calibration.faults
            self._reasons |= {x: f"its input {faults[x.input]}" for x in self._layers if x.input in faults}
            self._revert_all_if_no_gain(target)
        if not self._layers:
            return self._in_float("no layer of the model would gain by int8")

        self._progress("correcting biases")
        self._errors, self._calibration.corrections = self._instrumented().errors(self._samples.calibration)
        evaluation = self._fit()
        if excess := self._budget.excess(evaluation):
            return self._in_float(
                f"the budget cannot be met: even with only the least sensitive layer in int8, {excess}"
            )
        self._revert_all_if_no_gain(target)
        if not self._layers:
            return self._in_float("the budget leaves too few layers in int8 to make the model faster")
        return self._result(evaluation, self._summary())

    @property
    def _layers(self) -> list[LinearLayer]:
        """Those that are still to be in int8."""
        return [
            candidate.layer
            for candidate in self._candidates
            if candidate.layer and candidate.layer not in self._reasons
        ]

    def _size_deciders(self) -> dict[LinearLayer, str]:
        """In a detector that is every layer, and then a metric may judge them."""
        deciding = shape_deciders(self._float_model, self._float_model.outputs)
        layers = [layer for layer in self._layers if layer.output in deciding]
        is_judged = len(layers) == len(self._layers) and self._float_score is not None
        return {} if is_judged else dict.fromkeys(layers, DECIDES_A_SIZE)

    def _revert_all_if_no_gain(self, target: Arithmetic) -> None:
        costs = {x.layer: gains.as_sampled(self._float_model, x.layer) for x in self._candidates if x.layer}
        if target.saving(costs.values(), map(costs.__getitem__, self._layers)) < MIN_SAVING:
            reason = f"int8 would be no faster: all that could be in it saves under {MIN_SAVING:.0%} of the work"
            self._reasons |= dict.fromkeys(self._layers, reason)

    def _compile(self, model: LooseModel) -> Compiled:
        # The trial before this one is full of reference cycles, and holds as many weights.
        if self._weight_bytes >= _MIN_BYTES_TO_COLLECT:
            gc.collect()
        return self._compile_source(Source(OnnxFrontend(model)))

    def _runner(self, model: LooseModel) -> Run:
        return self._compile(model).run

    def _fit(self) -> Evaluation:
        """Reverts layers to float until the budget holds. If all must go, the evaluation is that of the last trial."""
        evaluation = self._evaluate(self._layers)
        if not self._budget.excess(evaluation):
            return evaluation
        if not self._sensitivities:
            self._rank(evaluation)
        return self._search(evaluation)

    def _instrumented(self) -> InstrumentedModel:
        """It is compiled anew for each use, so that memory holds one trial's packed weights at a time."""
        return InstrumentedModel(self._float_model, self._layers, self._calibration, self._runner)

    def _rank(self, evaluation: Evaluation) -> None:
        worst = self._samples.validation_sample(evaluation.worst_samples[evaluation.worst_output])
        samples = [*self._samples.smallest(_RANKING_SAMPLES), worst]
        for layer, sensitivity in self._instrumented().sensitivities(samples, self._calibration.corrections):
            self._sensitivities[layer] = sensitivity
            self._progress(f"ranking layers by sensitivity: {len(self._sensitivities)} of {len(self._layers)}")

    def _search(self, evaluation: Evaluation) -> Evaluation:
        """Bisects on how many of the most sensitive layers revert to float."""
        ranked = sorted(self._layers, key=lambda layer: (self._sensitivities[layer], self._errors[layer]), reverse=True)
        evaluations, too_few, enough = {0: evaluation}, 0, len(ranked)
        while too_few + 1 < enough:
            count = (too_few + 1 + enough) // 2
            evaluations[count] = self._evaluate(ranked[count:])
            too_few, enough = (count, enough) if self._budget.excess(evaluations[count]) else (too_few, count)
        self._reasons |= dict.fromkeys(ranked[:enough], "it is among the most sensitive, and the budget needs it back")
        return evaluations[min(enough, len(ranked) - 1)]

    def _evaluate(self, layers: Sequence[LinearLayer]) -> Evaluation:
        self._progress(f"evaluating the model with {counted(len(layers), 'layer')} in int8")
        model, distance = self._compile(write_qdq(self._float_model, layers, self._calibration)), OutputErrors()
        for feeds, expected in zip(self._samples.validation, self._samples.expected, strict=True):
            distance.add(model.run(feeds), expected)
        score = self._budget.score(model)
        drop = None if score is None or self._float_score is None else self._float_score - score
        worst_samples = {name: self._samples.numbers[index] for name, index in distance.worst_samples.items()}
        return Evaluation(distance.errors, drop, frozenset(distance.resized), worst_samples)

    def _summary(self) -> str:
        weights = sum(candidate.layer.filters.size for candidate in self._candidates if candidate.layer)
        share = sum(layer.filters.size for layer in self._layers) / weights
        total = counted(len(self._candidates), "layer")
        return f"{len(self._layers)} of {total} in int8, with {share:.0%} of the weights."

    def _in_float(self, why: str) -> Quantization:
        evaluation = Evaluation(
            dict.fromkeys(self._float_model.outputs, 0.0), None if self._float_score is None else 0.0
        )
        return self._result(evaluation, f"{why}. The model is left in float.")

    def _result(self, evaluation: Evaluation, message: str) -> Quantization:
        model = write_qdq(self._float_model, self._layers, self._calibration).whole()
        layers = tuple(map(self._report, self._candidates))
        return Quantization(model, layers, bool(self._layers), message, evaluation.errors, evaluation.drop)

    def _report(self, candidate: Candidate) -> LayerReport:
        if not (layer := candidate.layer):
            return LayerReport(candidate.name, candidate.op_type, "float", candidate.reason, None, None, False)
        reason = self._reasons.get(layer, "")
        is_smoothed = not reason and layer.input in self._calibration.smoothings
        measured = self._errors.get(layer), self._sensitivities.get(layer)
        return LayerReport(
            candidate.name, candidate.op_type, "float" if reason else "int8", reason, *measured, is_smoothed
        )
