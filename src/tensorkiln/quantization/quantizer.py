"""The steps of quantising: choose layers, calibrate, correct biases, and give layers back until the budget holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tensorkiln.diagnostics.naming import counted
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.frontends.onnx.file.source import LooseModel
from tensorkiln.frontends.onnx.frontend import OnnxFrontend
from tensorkiln.frontends.source import Source
from tensorkiln.passes import Int8
from tensorkiln.quantization import cost_model
from tensorkiln.quantization.accuracy import Budget, Distance, Verdict
from tensorkiln.quantization.calibration import Calibration, calibrate
from tensorkiln.quantization.draft import Draft
from tensorkiln.quantization.layers import Layer, Site, find_sites
from tensorkiln.quantization.probe import Probe
from tensorkiln.quantization.result import LayerReport, Quantization
from tensorkiln.quantization.samples import Arrays, Run, Samples
from tensorkiln.quantization.sizing import deciding_sizes
from tensorkiln.quantization.writing import write

#: Ranking takes a run for each layer and each of so many samples, and one more on the sample that is furthest off.
_RANKING_SAMPLES = 2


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
        if not isinstance(frontend := source.frontend, OnnxFrontend):
            raise UnsupportedError("only an ONNX model can be quantised, since the result is an ONNX file.")
        self._samples, self._budget, self._compile_source, self._progress = samples, budget, compile, progress
        # Layers are chosen for the inputs that take longest.
        self._draft = Draft(frontend.model, samples.largest_shapes())
        self._sites = list(find_sites(self._draft))
        self._calibration = Calibration()
        #: Why each layer that is in float is so.
        self._reasons: dict[Layer, str] = {}
        self._errors: dict[Layer, float] = {}
        self._harms: dict[Layer, float] = {}
        self._float_score: float | None = None

    def quantize(self, original: Compiled, target: Int8) -> Quantization:
        self._float_score = self._budget.score(original)
        if self._float_score is not None and not math.isfinite(self._float_score):
            raise InputError(f"metric gives {self._float_score} for the float model, but must give a finite number.")
        self._reasons = cost_model.objections(self._draft, self._layers, target.speedup)
        self._give_up_if_futile(target)
        if self._layers:
            self._progress(f"calibrating on {counted(len(self._samples.calibrating), 'sample')}")
            self._calibration = calibrate(self._draft, self._layers, self._samples.calibrating, self._runner)
            self._calibration.avoids_saturation = target.avoids_saturation
            faults = self._calibration.faults
            self._reasons |= {x: f"its input {faults[x.input]}" for x in self._layers if x.input in faults}
            self._give_up_if_futile(target)
        if not self._layers:
            return self._in_float("no layer of the model would gain by int8")

        self._progress("correcting biases")
        self._errors, self._calibration.corrections = self._probe().errors(self._samples.calibrating)
        verdict = self._fit()
        if excess := self._budget.excess(verdict):
            return self._in_float(f"the budget cannot be met: even with only the least harmful layer in int8, {excess}")
        self._give_up_if_futile(target)
        if not self._layers:
            return self._in_float("the budget leaves too few layers in int8 to make the model faster")
        return self._result(verdict, self._summary())

    @property
    def _layers(self) -> list[Layer]:
        """Those that are still to be in int8."""
        return [site.layer for site in self._sites if site.layer and site.layer not in self._reasons]

    def _give_up_if_futile(self, target: Int8) -> None:
        every = [site.layer for site in self._sites if site.layer]
        if cost_model.saving(self._draft, every, self._layers, target.speedup) < cost_model.LEAST_SAVING:
            least = cost_model.LEAST_SAVING
            reason = f"int8 would be no faster: all that could be in it saves under {least:.0%} of the work"
            self._reasons |= dict.fromkeys(self._layers, reason)

    def _compile(self, model: LooseModel) -> Compiled:
        return self._compile_source(Source(OnnxFrontend(model)))

    def _runner(self, model: LooseModel) -> Run:
        return self._compile(model).run

    def _fit(self) -> Verdict:
        """Gives layers back until the budget holds. If all must go, the verdict is that of the last trial."""
        verdict = self._judge(self._layers)
        if self._give_back_for_sizes(verdict):
            return self._fit()
        if not self._budget.excess(verdict):
            return verdict
        if not self._harms:
            self._rank(verdict)
        return self._search(verdict)

    def _give_back_for_sizes(self, verdict: Verdict) -> bool:
        """The layers on which a changed size depends go back, unless that is all: then the search may do better."""
        if not verdict.resized or self._budget.max_error is None:
            return False
        deciding = deciding_sizes(self._draft, verdict.resized)
        layers = [layer for layer in self._layers if layer.output in deciding]
        if len(layers) in (0, len(self._layers)):
            return False
        self._reasons |= dict.fromkeys(layers, "the size of an output depends on it, and int8 changed that size")
        return True

    def _probe(self) -> Probe:
        """It is compiled anew for each use, so that memory holds one trial's packed weights at a time."""
        return Probe(self._draft, self._layers, self._calibration, self._runner)

    def _rank(self, verdict: Verdict) -> None:
        worst = self._samples.set_aside(verdict.worst_samples[verdict.worst_output])
        samples = [*self._samples.smallest(_RANKING_SAMPLES), worst]
        for layer, harm in self._probe().harms(samples, self._calibration.corrections):
            self._harms[layer] = harm
            self._progress(f"ranking layers by harm: {len(self._harms)} of {len(self._layers)}")

    def _search(self, verdict: Verdict) -> Verdict:
        """Bisects on how many of the most harmful layers go back to float. Any trial may show that a size changes."""
        ranked = sorted(self._layers, key=lambda layer: (self._harms[layer], self._errors[layer]), reverse=True)
        verdicts, too_few, enough = {0: verdict}, 0, len(ranked)
        while too_few + 1 < enough:
            count = (too_few + 1 + enough) // 2
            verdicts[count] = self._judge(ranked[count:])
            if self._give_back_for_sizes(verdicts[count]):
                return self._fit()
            too_few, enough = (count, enough) if self._budget.excess(verdicts[count]) else (too_few, count)
        self._reasons |= dict.fromkeys(ranked[:enough], "it is among the most harmful, and the budget needs it back")
        return verdicts[min(enough, len(ranked) - 1)]

    def _judge(self, layers: Sequence[Layer]) -> Verdict:
        self._progress(f"judging the model with {counted(len(layers), 'layer')} in int8")
        model, distance = self._compile(write(self._draft, layers, self._calibration)), Distance()
        for feeds, expected in zip(self._samples.judging, self._samples.expected, strict=True):
            distance.add(model.run(feeds), expected)
        score = self._budget.score(model)
        drop = None if score is None or self._float_score is None else self._float_score - score
        worst_samples = {name: self._samples.numbers[place] for name, place in distance.worst_samples.items()}
        return Verdict(distance.errors, drop, frozenset(distance.resized), worst_samples)

    def _summary(self) -> str:
        weights = sum(site.layer.filters.size for site in self._sites if site.layer)
        share = sum(layer.filters.size for layer in self._layers) / weights
        return f"{len(self._layers)} of {counted(len(self._sites), 'layer')} in int8, with {share:.0%} of the weights."

    def _in_float(self, why: str) -> Quantization:
        verdict = Verdict(dict.fromkeys(self._draft.outputs, 0.0), None if self._float_score is None else 0.0)
        return self._result(verdict, f"{why}. The model is left in float.")

    def _result(self, verdict: Verdict, message: str) -> Quantization:
        model = write(self._draft, self._layers, self._calibration).whole()
        layers = tuple(map(self._report, self._sites))
        return Quantization(model, layers, bool(self._layers), message, verdict.errors, verdict.drop)

    def _report(self, site: Site) -> LayerReport:
        if not (layer := site.layer):
            return LayerReport(site.name, site.op_type, "float", site.reason, None, None, False)
        reason = self._reasons.get(layer, "")
        is_smoothed = not reason and layer.input in self._calibration.smoothings
        measured = self._errors.get(layer), self._harms.get(layer)
        return LayerReport(site.name, site.op_type, "float" if reason else "int8", reason, *measured, is_smoothed)
