"""Forests, boosters, an SVM, a linear model and pipelines with strings, beside ONNX Runtime, on 1 and on 1,000 rows."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tensorkiln as kiln
import tensorkiln.ort
from benchmarks import report
from benchmarks.engines import OURS, REFERENCE
from benchmarks.report import Result
from benchmarks.workloads import Feeds
from benchmarks.workloads.sources import cached
from tensorkiln.diagnostics.benchmark import time_interleaved, worst_error
from tensorkiln.runtime.system import usable_cores

DROP_IN = f"{OURS}.ort"
LEGEND = (
    "The median time of a call. A ratio is ONNX Runtime's time over Tensorkiln's, through `kiln.compile` and through\n"
    "the drop-in. Every call has the same rows, which suits ONNX Runtime's branches. The models are trained on\n"
    "synthetic data. The error is the distance of the scores from ONNX Runtime's, in relative norm."
)
TRAINED, ROWS, FEATURES = 5000, 1000, 30
TOLERANCE = 1e-4
#: Rounding decides the label of a row whose classes tie.
MOST_OTHER_LABELS = 0.005


@cache
def numbers() -> tuple[Feeds, np.ndarray]:
    from sklearn.datasets import make_classification

    x, y = make_classification(TRAINED + ROWS, FEATURES, n_informative=15, flip_y=0.05, random_state=0)
    return {"X": x.astype(np.float32)}, y


def with_gaps() -> tuple[Feeds, np.ndarray]:
    x, y = numbers()[0]["X"], numbers()[1]
    return {"X": np.where(np.random.default_rng(0).random(x.shape) < 0.05, np.float32(np.nan), x)}, y


def columns() -> tuple[Feeds, np.ndarray]:
    """Six columns of numbers with gaps, and four of strings with twelve categories each."""
    (feeds, y), names = with_gaps(), np.array([f"category {number}" for number in range(12)], object)
    categories = names[np.digitize(numbers()[0]["X"][:, 6:10], np.linspace(-4, 4, 11))]
    table = [*feeds["X"][:, :6].T, *categories.T]
    return {f"column{place}": column[:, None].copy() for place, column in enumerate(table)}, np.where(y, "yes", "no")


def documents() -> tuple[Feeds, np.ndarray]:
    """Of 20 to 120 words, which follow Zipf's law, each of four topics with its own order of them."""
    random = np.random.default_rng(0)
    words = np.array(["".join(random.choice([*"etaoinshrdluC"], random.integers(2, 10))) for _ in range(20_000)])
    topics = random.integers(4, size=TRAINED + ROWS)
    ranks = (random.zipf(1.2, random.integers(20, 120)) for _ in topics)
    texts = [" ".join(words[(each + 3 * topic) % len(words)]) + "." for each, topic in zip(ranks, topics, strict=True)]
    return {"X": np.array(texts, object)}, np.array(["news", "sport", "science", "art"])[topics]


def converted(estimator: Any, feeds: Feeds, y: np.ndarray, **options: Any) -> onnx.ModelProto:
    import pandas
    from skl2onnx import to_onnx

    x = feeds["X"] if "X" in feeds else pandas.DataFrame({name: column[:, 0] for name, column in feeds.items()})
    return to_onnx(estimator.fit(x, y), initial_types=declared(feeds), options=options or None)


def declared(feeds: Feeds) -> list[tuple[str, Any]]:
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType

    kinds = {"f": FloatTensorType, "O": StringTensorType}
    return [(name, kinds[array.dtype.kind]([None, *array.shape[1:]])) for name, array in feeds.items()]


def forest(feeds: Feeds, y: np.ndarray, **options: Any) -> onnx.ModelProto:
    from sklearn.ensemble import RandomForestClassifier

    return converted(RandomForestClassifier(500, random_state=0), feeds, y, **options)


def booster(library: str, feeds: Feeds, y: np.ndarray) -> onnx.ModelProto:
    import lightgbm
    import onnxmltools
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType

    kind = xgboost.XGBClassifier if library == "xgboost" else partial(lightgbm.LGBMClassifier, verbose=-1)
    fitted = kind(n_estimators=500, learning_rate=0.03, n_jobs=1).fit(feeds["X"], y)
    return getattr(onnxmltools, f"convert_{library}")(fitted, initial_types=[("X", FloatTensorType([None, FEATURES]))])


def svm(feeds: Feeds, y: np.ndarray) -> onnx.ModelProto:
    from sklearn.svm import SVC

    return converted(SVC(probability=True, random_state=0), feeds, y)


def linear(feeds: Feeds, y: np.ndarray) -> onnx.ModelProto:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return converted(make_pipeline(StandardScaler(), LogisticRegression()), feeds, y)


def table(feeds: Feeds, y: np.ndarray) -> onnx.ModelProto:
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import GradientBoostingClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    steps = (SimpleImputer(), [*feeds][:6]), (OneHotEncoder(handle_unknown="ignore"), [*feeds][6:])
    return converted(make_pipeline(make_column_transformer(*steps), GradientBoostingClassifier()), feeds, y)


def text(feeds: Feeds, y: np.ndarray) -> onnx.ModelProto:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), max_features=10_000), LogisticRegression())
    # ONNX Runtime's default is a locale that many machines lack.
    return converted(pipeline, feeds, y, tfidfvectorizer__locale="C.UTF-8")


@dataclass(frozen=True)
class Case:
    title: str
    data: Callable[[], tuple[Feeds, np.ndarray]]
    train: Callable[[Feeds, np.ndarray], onnx.ModelProto]


CASES = {
    "forest": Case("Random forest, 500 trees", numbers, partial(forest, zipmap=False)),
    "forest-zipmap": Case("The same, with ZipMap", numbers, forest),
    "xgboost": Case("XGBoost, 500 trees", with_gaps, partial(booster, "xgboost")),
    "lightgbm": Case("LightGBM, 500 trees, ZipMap", with_gaps, partial(booster, "lightgbm")),
    "svm": Case("RBF SVM with probabilities, ZipMap", numbers, svm),
    "linear": Case("Scaler and logistic regression, ZipMap", numbers, linear),
    "columns": Case("Ten columns, four of strings, 100 boosted trees, ZipMap", columns, table),
    "text": Case("TF-IDF of 10,000 n-grams and logistic regression, ZipMap", documents, text),
}


def prepared(name: str) -> tuple[Path, Feeds]:
    """The model's file, and rows that it was not trained on."""
    feeds, y = CASES[name].data()

    def write(file: Path) -> None:
        onnx.save(CASES[name].train({key: array[:TRAINED] for key, array in feeds.items()}, y[:TRAINED]), file)

    return cached(f"classical-{name}.onnx", write), {key: array[TRAINED:] for key, array in feeds.items()}


def session(library: Any, path: Path, threads: int) -> Any:
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return library.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def measure(name: str, threads: int, seconds: float) -> list[Result]:
    import onnxruntime

    path, all_feeds = prepared(name)
    model = kiln.compile(path, threads=threads)
    sessions = {DROP_IN: session(tensorkiln.ort, path, threads), REFERENCE: session(onnxruntime, path, threads)}
    results = []
    for rows in (1, ROWS):
        feeds = {key: array[:rows] for key, array in all_feeds.items()}
        calls = {OURS: partial(model.run, feeds)} | {x: partial(each.run, None, feeds) for x, each in sessions.items()}
        results.append(result := Result(f"{name}-{rows}", f"{CASES[name].title}: {rows:,} row{'s' * (rows > 1)}"))
        timings = time_interleaved(calls, seconds)
        labels, scores = calls[REFERENCE]()
        for engine, call in calls.items():
            own_labels, own_scores = call().values() if engine == OURS else call()
            error = worst_error({"scores": own_scores}, {"scores": scores})
            if error > TOLERANCE or np.mean(own_labels != labels) > MOST_OTHER_LABELS:
                result.fail(OURS, f"{engine} gives other labels, or scores that differ by {error:.1e}.")
            result.figures[engine] = {"median_seconds": timings[engine].median, "error": error}
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.classical", description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores(), metavar="N", help="default: %(default)s")
    names, arguments = report.parse_cases(parser, CASES, seconds=3)
    results = [result for name in names for result in measure(name, arguments.threads, arguments.seconds)]
    setting = {"peers": [REFERENCE], "machine": arguments.record, "threads": arguments.threads}
    return report.finish("classical", LEGEND, results, **setting)


if __name__ == "__main__":
    sys.exit(main())
