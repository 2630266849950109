"""scikit-learn's estimators, XGBoost and LightGBM, as their converters write them, against ONNX Runtime."""

import numpy as np
import pytest

import tensorkiln.ort
from benchmarks import classical
from tests.frontends.onnx.classical import agreeing, assert_same
from tests.frontends.onnx.spelling import peer

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore")]

random = np.random.default_rng(0)
X, TESTED = (np.abs(random.normal(size=(rows, 6))).astype(np.float32) for rows in (150, 140))
TARGET = X[:, 0] + X[:, 1] * X[:, 2]
THREE = np.digitize(TARGET, np.quantile(TARGET, [0.33, 0.66]))
LABELS = {"three numbers": THREE, "two strings": np.where(np.median(TARGET) < TARGET, "sí", "no")}
SMALL = {"n_estimators": 8, "max_iter": 20, "n_components": 2, "cv": 2, "random_state": 0, "probability": True}

CLASSIFIERS = """
    AdaBoostClassifier BaggingClassifier BernoulliNB CalibratedClassifierCV ComplementNB DecisionTreeClassifier
    ExtraTreesClassifier GaussianNB GradientBoostingClassifier HistGradientBoostingClassifier KNeighborsClassifier
    LinearDiscriminantAnalysis LinearSVC LogisticRegression MLPClassifier MultinomialNB NuSVC
    QuadraticDiscriminantAnalysis RandomForestClassifier RidgeClassifier SGDClassifier SVC
"""
OTHERS = """
    AdaBoostRegressor BayesianGaussianMixture BayesianRidge Binarizer DecisionTreeRegressor ElasticNet GaussianMixture
    GradientBoostingRegressor HistGradientBoostingRegressor IsolationForest KMeans KNeighborsRegressor KernelPCA
    LinearSVR MLPRegressor MinMaxScaler Normalizer OneClassSVM PCA PoissonRegressor PolynomialFeatures PowerTransformer
    RandomForestRegressor Ridge RobustScaler SVR StandardScaler TruncatedSVD
"""


def with_gaps(x):
    return np.where(np.random.default_rng(len(x)).random(x.shape) < 0.15, np.float32(np.nan), x)


def check(name, y, x=X, tested=TESTED, **options):
    from skl2onnx import to_onnx
    from sklearn.utils import all_estimators

    estimator = dict(all_estimators())[name]()
    estimator.set_params(**{key: value for key, value in SMALL.items() if key in estimator.get_params()})
    if name == "LinearDiscriminantAnalysis":
        estimator.set_params(n_components=None)
    model = to_onnx(estimator.fit(x, y), x[:1], target_opset={"": 21, "ai.onnx.ml": 3}, options=options or None)
    agreeing(model, {"X": tested}, {"X": tested[:1]})


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("name", CLASSIFIERS.split())
def test_a_classifier(name, labels):
    check(name, LABELS[labels])


@pytest.mark.parametrize("name", OTHERS.split())
def test_another_estimator(name):
    check(name, TARGET)


@pytest.mark.on_opencl_too
@pytest.mark.parametrize("name", ["RandomForestClassifier", "HistGradientBoostingClassifier", "SimpleImputer"])
def test_missing_values(name):
    check(name, THREE, with_gaps(X), with_gaps(TESTED))


@pytest.mark.parametrize("name", ["RandomForestClassifier", "Ridge", "StandardScaler", "KNeighborsRegressor"])
def test_double_precision(name):
    check(name, THREE, X.astype(np.float64), TESTED.astype(np.float64))


def test_the_converters_options():
    check("KNeighborsRegressor", TARGET, optim="cdist")
    check("DecisionTreeRegressor", TARGET, decision_path=True, decision_leaf=True)
    check("GradientBoostingClassifier", LABELS["two strings"], raw_scores=True, zipmap="columns")


@pytest.mark.on_opencl_too
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
@pytest.mark.parametrize("classes", [0, 2, 3])
def test_a_booster_with_missing_values(library, classes):
    import lightgbm
    import onnxmltools
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType

    x, y = with_gaps(X), np.minimum(THREE, classes - 1) if classes else TARGET
    if library == "xgboost":
        fitted = (xgboost.XGBClassifier if classes else xgboost.XGBRegressor)(n_estimators=30, n_jobs=1).fit(x, y)
    else:
        x[:, 3] = THREE * 3 + random.integers(5, size=len(x))
        kind = lightgbm.LGBMClassifier if classes else lightgbm.LGBMRegressor
        small = {"min_child_samples": 3, "min_data_per_group": 2, "cat_smooth": 1}
        fitted = kind(n_estimators=30, n_jobs=1, verbose=-1, **small).fit(x, y, categorical_feature=[3])
    model = getattr(onnxmltools, f"convert_{library}")(fitted, initial_types=[("X", FloatTensorType([None, 6]))])
    agreeing(model, {"X": x}, {"X": with_gaps(TESTED)}, {"X": x[:1]})


@pytest.mark.parametrize("name", ["columns", "text", "linear"])
def test_a_pipeline_through_the_drop_in(name):
    feeds, y = classical.CASES[name].data()
    model = classical.CASES[name].train({key: array[:300] for key, array in feeds.items()}, y[:300])
    feeds = {key: array[-50:] for key, array in feeds.items()}
    assert_same(tensorkiln.ort.InferenceSession(model.SerializeToString()).run(None, feeds), peer(model, feeds))
