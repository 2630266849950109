"""Classical models, written by hand, and comparing results that may hold strings and maps."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.frontends.onnx.spelling import build, peer

ML = "ai.onnx.ml"
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")


def strings(*values):
    return np.array(values, object)


def declared(name, example):
    """Its first axis may have any size."""
    if isinstance(example, dict):
        key, value = (element_type(np.array([item])) for item in next(iter(example.items())))
        value = helper.make_tensor_type_proto(TensorProto.FLOAT if value == TensorProto.DOUBLE else value, [])
        return helper.make_value_info(name, helper.make_map_type_proto(key, value))
    return helper.make_tensor_value_info(name, element_type(example), [None, *example.shape[1:]][: example.ndim])


def element_type(array):
    return TensorProto.STRING if array.dtype.kind in "OU" else helper.np_dtype_to_tensor_dtype(array.dtype)


def node(op_type, inputs, outputs, **attributes):
    """Names are separated by spaces. The operator's name may start with "ml." or "ms."."""
    prefix, _, name = op_type.rpartition(".")
    domain = {"": "", "ml": ML, "ms": "com.microsoft"}[prefix]
    return helper.make_node(name, inputs.split(), outputs.split(), f"{name}:{outputs}", domain=domain, **attributes)


def model_of(nodes, feeds, outputs, ml_opset=3, **weights):
    graph = helper.make_graph(
        nodes,
        "classical",
        [declared(name, example) for name, example in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid(*each) for each in (("", 21), (ML, ml_opset), ("com.microsoft", 1))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def assert_same(ours, theirs, tolerance=2e-5):
    assert type(ours) is type(theirs)
    if isinstance(theirs, list):
        assert len(ours) == len(theirs)
        if theirs and isinstance(theirs[0], dict):
            assert [list(each) for each in ours] == [list(each) for each in theirs]
            assert {type(value) for each in ours for value in each.values()} == {float}
            ours, theirs = ([np.array([list(each.values()) for each in maps])] for maps in (ours, theirs))
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, tolerance)
    elif theirs.dtype.kind == "f":
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=tolerance, strict=True)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def agreeing(model, *feeds, **options):
    """The compiled model, once it has given ONNX Runtime's results."""
    compiled = build(model, **options)
    for each in feeds:
        assert_same(list(compiled.run(each).values()), peer(model, each))
    return compiled


def random_trees(role, leaves, votes, *, features=5, modes=MODES, thresholds=None, seed=0):
    """The attributes of an old tree ensemble with trees of so many leaves. `votes(tree)` gives a leaf's by target."""
    random, nodes, cast = np.random.default_rng(seed), [], []
    for tree, count in enumerate(leaves):
        waiting, made = [(0, count)], 1
        while waiting:
            own, count = waiting.pop()
            if count == 1:
                nodes.append((tree, own, 0, "LEAF", 0.0, 0, 0, 0))
                cast += ((tree, own, target, float(weight)) for target, weight in votes(tree).items())
                continue
            threshold = random.normal() if thresholds is None else random.choice(thresholds)
            test = int(random.integers(features)), str(random.choice(modes)), float(threshold)
            nodes.append((tree, own, *test, made, made + 1, int(random.integers(2))))
            share = int(random.integers(1, count))
            waiting, made = [*waiting, (made + 1, count - share), (made, share)], made + 2
    names = "treeids nodeids featureids modes values truenodeids falsenodeids missing_value_tracks_true"
    attributes = {f"nodes_{name}": column for name, column in zip(names.split(), zip(*nodes, strict=True), strict=True)}
    columns = zip(("treeids", "nodeids", "ids", "weights"), zip(*cast, strict=True), strict=True)
    return attributes | {f"{role}_{name}": column for name, column in columns}


def pipeline():
    """Columns of text, of categories and of numbers, a forest, labels that are strings, and ZipMap. And its feeds."""
    feeds = {
        "note": strings("Cheap FLIGHT, cheap!", "", "naïve [b]flight[/b] deal"),
        "port": strings(["S"], ["unseen"], ["Zürich"]),
        "fare": np.array([[0.5], [np.nan], [-1]], np.float32),
    }
    random, labels = np.random.default_rng(1), ["no", "[bold]sí", "maybe\0"]
    trees = random_trees("class", [9] * 6, lambda _: dict(enumerate(random.random(3))), features=6, modes=MODES[:1])
    grams = {"pool_strings": ["cheap", "deal", "cheap", "flight"], "ngram_counts": [0, 2], "ngram_indexes": [0, 1, 2]}
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0}
    nodes = [
        node("StringNormalizer", "note", "lower", case_change_action="LOWER", locale="C.UTF-8"),
        node("ms.Tokenizer", "lower", "tokens", tokenexp="[a-z]+", mark=0, mincharnum=1, pad_value="#"),
        node("TfIdfVectorizer", "tokens", "counts", mode="TF", **grams, **lengths),
        node("ml.OneHotEncoder", "port", "hot", cats_strings=["S", "Zürich"]),
        node("Flatten", "hot", "ports"),
        node("Concat", "counts ports fare", "x", axis=1),
        node("ml.TreeEnsembleClassifier", "x", "label scores", classlabels_strings=labels, **trees),
        node("ml.ZipMap", "scores", "chances", classlabels_strings=labels),
    ]
    return model_of(nodes, feeds, "label chances"), feeds


def every_step():
    """A model that needs each of the functions that run at the edges, and its feeds."""
    feeds = {"x": strings("1 B", "a", "1 b"), "map": {"b": 2.0, "z": 1.0}, "digits": strings("1.5", "2")}
    nodes = [
        node("StringNormalizer", "x", "lower", case_change_action="LOWER", stopwords=["a"], locale="C.UTF-8"),
        node("ms.Tokenizer", "lower", "tokens", tokenexp="[a-z]+", mark=0, mincharnum=1, pad_value="#"),
        node("StringConcat", "x x", "twice"),
        node("StringSplit", "twice", "pieces counts"),
        node("RegexFullMatch", "pieces", "matches", pattern="B."),
        node("ms.MurmurHash3", "x", "hashes"),
        node("Equal", "x twice", "alike"),
        node("Cast", "digits", "numbers", to=TensorProto.FLOAT),
        node("ml.DictVectorizer", "map", "row", string_vocabulary=["a", "b"]),
        node("ml.ZipMap", "row", "maps", classlabels_int64s=[3, 1]),
    ]
    return model_of(nodes, feeds, "tokens matches hashes alike numbers maps"), feeds
