"""Tree ensembles: both CPU kernels and the general lowering against ONNX Runtime, and damaged trees."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array

import tensorkiln as kiln
from tensorkiln.frontends.onnx.reader import read
from tensorkiln.graph import Interpreter
from tensorkiln.library.cpu.trees.sweep import BinKeys
from tensorkiln.ops.special.tree_nodes import Keys, TreeTraversal
from tests.emulators.machines import running
from tests.frontends.onnx.classical import MODES, agreeing, assert_same, model_of, node, random_trees
from tests.frontends.onnx.spelling import build, normal, peer

random = np.random.default_rng(0)
SPECIAL = np.array([-np.inf, -3e38, -1, -1e-45, -0.0, 0, 1e-45, 1, 1 + 2**-23, 3e38, np.inf, np.nan], np.float32)


def rows(count, features=5):
    x = normal(count, features)
    return {"x": np.where(random.random(x.shape) < 0.1, np.float32(np.nan), x)}


def regressor(leaves, targets=1, *, x=None, own_target=False, trees=None, **attributes):
    def votes(tree):
        return {tree % targets: random.normal()} if own_target else dict(enumerate(random.normal(size=targets)))

    attributes = random_trees("target", leaves, votes, **trees or {}) | {"n_targets": targets} | attributes
    return model_of([node("ml.TreeEnsembleRegressor", "x", "y", **attributes)], x or rows(1), "y")


def kinds(compiled, feeds):
    return {dispatch.kind for dispatch in compiled.profile(feeds, seconds=0).dispatches}


SHAPES = {
    "a booster": ([1, 2, 31, 64, 17] * 7, 1, False, True),
    "a booster of three classes": ([20, 1, 33] * 9 + [5], 3, True, True),
    "a shallow forest": ([40] * 29 + [256], 11, False, True),
    "a deep forest": ([257, 600, 1, 90], 3, False, False),
}


@pytest.mark.on_opencl_too
@pytest.mark.parametrize("shape", SHAPES)
def test_any_number_of_rows(shape):
    leaves, count, own_target, is_swept = SHAPES[shape]
    model = regressor(leaves, count, own_target=own_target, trees={"modes": MODES[:4]})
    compiled = agreeing(model, *map(rows, (1, 2, 17, 127, 129, 300, 1100)))
    assert compiled(rows(0)["x"]).shape == (0, count)
    assert compiled.specializer.device or ("binkeys" in kinds(compiled, rows(200))) == is_swept


@pytest.mark.extended
@pytest.mark.parametrize("target", ["x86-64", "avx2", "avx512", "aarch64"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_target(shape, target):
    leaves, count, own_target, _ = SHAPES[shape]
    model = regressor(leaves, count, own_target=own_target)
    with running(model, target) as run:
        for feeds in map(rows, (1, 33, 300)):
            assert_same(list(run(feeds).values()), peer(model, feeds))


@pytest.mark.on_opencl_too
@pytest.mark.parametrize("leaves", [[6] * 60, [300] * 3])
def test_every_test_of_special_numbers(leaves):
    feeds = {"x": random.choice(SPECIAL, (400, 3))}
    model = regressor(leaves, x=feeds, trees={"thresholds": SPECIAL, "features": 3})
    agreeing(model, feeds, {"x": feeds["x"][:3]})
    assert_same([*Interpreter().run_network(read(model).network, feeds).values()], peer(model, feeds))


def test_the_references_of_the_lowered_operators():
    feeds = {"x": random.choice(SPECIAL, (40, 3))}
    model = regressor([9] * 4, x=feeds, trees={"thresholds": SPECIAL, "features": 3})
    forest = next(each.operator.forest for each in read(model).network.graph.nodes if hasattr(each.operator, "forest"))
    table = forest.table
    keys = Keys().reference(feeds["x"], table.features, table.recipes)
    assert_same(
        forest.scores[TreeTraversal().reference(keys, table.roots, table.nodes)].sum(2)[:, 0], *peer(model, feeds)
    )
    bins = BinKeys(4, 1).reference(np.uint32([[0], [5], [9], [10]]), np.uint32([0, 5, 1, 9]), np.array([[0, 0, 2]]))
    assert (bins.ravel().astype(int) + 128).tolist() == [0, 1, 2, 3]


def test_a_feature_with_more_cuts_than_a_byte_has_values():
    model = regressor([30] * 60, x=rows(1, 1), trees={"features": 1, "modes": MODES[:1]})
    assert "binkeys" in kinds(agreeing(model, rows(500, 1)), rows(500, 1))


@pytest.mark.extended
def test_a_link_that_needs_more_than_32_bits():
    feeds = rows(9, 1 << 16)
    model = regressor([70_000], x=feeds, trees={"features": 1 << 16, "modes": MODES[:1]})
    forest = next(each.operator.forest for each in read(model).network.graph.nodes if hasattr(each.operator, "forest"))
    assert forest.table.nodes.dtype == np.uint64
    agreeing(model, feeds)


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32])
def test_other_types_of_feature(dtype):
    """Doubles may lie between a threshold and the next float."""
    x = random.integers(-2, 3, (200, 5)) + (dtype is np.float64) * random.integers(-1, 2, (200, 5)) * 1e-12
    feeds = {"x": x.astype(dtype)}
    trees = random_trees("class", [12] * 30, lambda _: dict(enumerate(random.random(3))), thresholds=[-1, 0, 0.5, 1])
    classifier = node("ml.TreeEnsembleClassifier", "x", "label y", classlabels_int64s=[7, 3, 5], **trees)
    agreeing(model_of([classifier], feeds, "label y"), feeds, {"x": feeds["x"][:1]})


@pytest.mark.parametrize(
    ("mode", "expected"), [*zip(MODES, ([1, 0], [1, 0], [0, 1], [0, 1], [0, 0], [1, 1]), strict=True)]
)
def test_a_threshold_between_two_floats(mode, expected):
    weights = iter([1, 0])
    trees = random_trees("target", [2], lambda _: {0: next(weights)}, features=1, modes=[mode])
    trees |= {"nodes_values": None, "nodes_values_as_tensor": from_array(np.array([1 + 2**-23 - 1e-12, 0, 0]))}
    feeds = {"x": np.float32([[1], [1 + 2**-23]])}
    model = model_of([node("ml.TreeEnsembleRegressor", "x", "y", n_targets=1, **trees)], feeds, "y")
    assert build(model)(feeds["x"]).ravel().tolist() == expected


@pytest.mark.parametrize("function", ["AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("own_target", [False, True])
def test_aggregates(function, own_target):
    model = regressor([14] * 17, 3, own_target=own_target, aggregate_function=function, base_values=[1.0, 2, 3])
    agreeing(model, rows(3), rows(150))


@pytest.mark.parametrize("transform", ["SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"])
def test_transforms(transform):
    trees = random_trees("target", [20], lambda _: {0: random.random(), random.integers(1, 3): random.random()})
    if transform == "PROBIT":
        trees = random_trees("target", [20], lambda _: dict(enumerate(random.uniform(0.001, 0.999, 3))))
    ensemble = node("ml.TreeEnsembleRegressor", "x", "y", n_targets=3, post_transform=transform, **trees)
    agreeing(model_of([ensemble], rows(1), "y"), rows(50))


TWO_CLASSES = {
    "a forest": (lambda _: {0: random.random() / 5}, {}),
    "a booster": (lambda _: {0: random.normal()}, {"post_transform": "LOGISTIC", "base_values": [0.3]}),
    "raw scores": (lambda _: {0: random.normal()}, {"base_values": [-0.3]}),
    "a score for each": (lambda _: {0: -(score := random.normal()), 1: score}, {"post_transform": "SOFTMAX"}),
}


@pytest.mark.parametrize("name", TWO_CLASSES)
def test_two_classes(name):
    votes, attributes = TWO_CLASSES[name]
    attributes = attributes | random_trees("class", [6] * 5, votes) | {"classlabels_strings": ["no", "yes"]}
    agreeing(model_of([node("ml.TreeEnsembleClassifier", "x", "label y", **attributes)], rows(1), "label y"), rows(60))


def test_a_booster_whose_leaves_are_all_positive_is_not_taken_for_a_forest():
    """ONNX Runtime does, and so compares the logit with 0.5."""
    attributes = random_trees("class", [6] * 5, lambda _: {0: random.random()}) | {"base_values": [-2.5]}
    attributes |= {"classlabels_int64s": [0, 1], "post_transform": "LOGISTIC"}
    model = model_of([node("ml.TreeEnsembleClassifier", "x", "label y", **attributes)], rows(1), "label y")
    label, chances = build(model)(rows(200)["x"])
    np.testing.assert_array_equal(label, chances[:, 1] > 0.5)
    np.testing.assert_allclose(chances.sum(1), 1, rtol=1e-6)
    assert 0 < chances.min() < chances.max() < 1


def test_results_depend_neither_on_the_threads_nor_on_the_other_rows():
    for model in regressor([40] * 300), regressor([300] * 30, 2):
        x = rows(700)["x"]
        alone, shared = build(model, threads=1), build(model, threads=3)
        np.testing.assert_array_equal(alone(x), shared(x))
        np.testing.assert_array_equal(alone(x)[:40], np.concatenate([shared(row[None]) for row in x[:40]]))


def test_trees_that_are_only_leaves():
    agreeing(regressor([1, 1, 1], 2), rows(3))


def chain(count, **changes):
    """A `TreeEnsemble` whose decisions each lead to the next by both branches: few nodes, and 2**count paths."""
    following, is_last = [*range(1, count), 0], [0] * (count - 1) + [1]
    attributes = {
        "tree_roots": [0],
        "nodes_modes": from_array(np.zeros(count, np.uint8)),
        "nodes_splits": from_array(np.zeros(count, np.float32)),
        "nodes_featureids": [0] * count,
        "nodes_truenodeids": following,
        "nodes_falsenodeids": [*following[:-1], 1],
        "nodes_trueleafs": is_last,
        "nodes_falseleafs": is_last,
        "leaf_targetids": [0, 0],
        "leaf_weights": from_array(np.float32([3, 4])),
        "n_targets": 1,
    }
    return model_of([node("ml.TreeEnsemble", "x", "y", **attributes | changes)], rows(1, 1), "y", ml_opset=5)


@pytest.mark.parametrize("count", [4, 2000])
def test_shared_subtrees_are_not_unfolded_without_bound(count):
    x = normal(200, 1)
    np.testing.assert_array_equal(build(chain(count, tree_roots=[0] * 9))(x), np.where(x <= 0, 27, 36))


@pytest.mark.parametrize("members", [[], [1], [2, -1, 1]])
def test_membership(members):
    modes, values = from_array(np.uint8([6, 6])), from_array(np.float32([5, 6, np.nan, *members, np.nan]))
    model = chain(2, nodes_modes=modes, membership_values=values, nodes_missing_value_tracks_true=[0, 1])
    x = np.float32([[-1], [0], [1], [2], [5], [np.nan]])
    np.testing.assert_array_equal(build(model)(x), np.where(np.isin(x, members) | np.isnan(x), 3, 4))


def damaged(**changes):
    return regressor([2], **changes)


DAMAGED = {
    "leads back into itself": lambda: damaged(nodes_truenodeids=[0, 0, 0]),
    "names node 9 of tree 0, which does not exist": lambda: damaged(nodes_falsenodeids=[9, 0, 0]),
    "names node 1 of tree 4": lambda: damaged(target_treeids=[4, 0]),
    "two nodes of one number": lambda: damaged(nodes_nodeids=[0, 1, 1]),
    "numbers a tree or a node -1": lambda: damaged(nodes_treeids=[-1, 0, 0]),
    "needs 3 entries in 'nodes_values'": lambda: damaged(nodes_values=[0.5]),
    "needs 2 entries in 'target_ids'": lambda: damaged(target_ids=[0]),
    "unknown mode 'BRANCH'": lambda: damaged(nodes_modes=["BRANCH", "LEAF", "LEAF"]),
    "names the feature -3": lambda: damaged(nodes_featureids=[-3, 0, 0]),
    "reads feature 5, but got only 5": lambda: damaged(nodes_featureids=[5, 0, 0]),
    "names the target or class 1": lambda: damaged(target_ids=[0, 1]),
    "targets, but has 1,099,511,627,776": lambda: damaged(n_targets=1 << 40),
    "2 base values for 1 targets": lambda: damaged(base_values=[1.0, 2]),
    "'nodes_nodeids' to be of type ints": lambda: damaged(nodes_nodeids=[0.0, 1.5, 2.0]),
    "too many to store": lambda: regressor([40], n_targets=1 << 20),
    "leads nowhere": lambda: chain(3, nodes_truenodeids=[1, 7, 0]),
    "names the node 3": lambda: chain(3, tree_roots=[3]),
    "names the kind of test 9": lambda: chain(1, nodes_modes=from_array(np.uint8([9]))),
    "0 sets in 'membership_values' for 1": lambda: chain(
        1, nodes_modes=from_array(np.uint8([6])), membership_values=from_array(np.float32([]))
    ),
    "deeper than the limit": lambda: chain(40_000),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damaged_trees(message):
    with pytest.raises((kiln.ModelError, kiln.UnsupportedError), match=f"^Node 'TreeEnsemble.*{message}"):
        build(DAMAGED[message]())
