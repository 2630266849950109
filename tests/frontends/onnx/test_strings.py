"""The operators on strings and maps, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import tensorkiln as kiln
from tests.frontends.onnx.classical import agreeing, model_of, node, pipeline, strings
from tests.frontends.onnx.spelling import build, normal

WORDS = strings("b", "", "é", "a", "unseen", "a\0")
SENTENCES = strings("It's 4 o'clock,  naïve x_y.", "", "...", "ab abc a 日本語 aab", "line\nbreak")


def single(op_type, x, ml_opset=3, **attributes):
    return model_of([node(op_type, "x", "y", **attributes)], {"x": x}, "y", ml_opset)


def check(op_type, x, *others, ml_opset=3, **attributes):
    return agreeing(single(op_type, x, ml_opset, **attributes), *({"x": each} for each in (x, *others)))


@pytest.mark.on_opencl_too
def test_a_whole_pipeline():
    model, feeds = pipeline()
    compiled = agreeing(model, feeds, {name: value[:1] for name, value in feeds.items()})
    label, chances = compiled.run({name: value[:0] for name, value in feeds.items()}).values()
    assert (label.shape, label.dtype, chances) == ((0,), object, [])
    assert compiled.run({name: value[1:2] for name, value in feeds.items()})["label"][0] == compiled(**feeds)[0][1]


def test_categories():
    keys, numbers = ["a", "é", "", "a\0"], np.array([3, 9, -1, 5])
    check("ml.LabelEncoder", WORDS, keys_strings=keys, values_floats=[1.0, 2, 3, 4], default_float=9.0)
    check("ml.LabelEncoder", WORDS, keys_strings=keys, values_strings=list("wxyz"))
    check("ml.LabelEncoder", numbers, keys_int64s=[9, 5, 3, 4], values_strings=keys, default_string="?")
    for x in WORDS, numbers:
        check("ml.CategoryMapper", x, cats_strings=keys, cats_int64s=[9, 5, 3, 4], default_int64=7, default_string="?")
        check("ml.LabelEncoder", x, ml_opset=1, classes_strings=keys, default_int64=7, default_string="?")
    check("ml.OneHotEncoder", WORDS.reshape(3, 2), cats_strings=keys)
    check("ml.OneHotEncoder", np.float32([[3, 5.5, 4]]), cats_int64s=[5, 3])
    strict = check("ml.OneHotEncoder", strings("a"), cats_strings=keys, zeros=0)
    with pytest.raises(kiln.InputError, match="Node 'OneHotEncoder:y' got a category that it does not know"):
        strict(["b"])


def test_strings_of_several_inputs_and_constants_are_moved_mixed_and_compared():
    feeds = {"a": WORDS.reshape(3, 2), "b": strings(["unseen"], ["new"], ["a"])}
    nodes = [
        node("Concat", "a b", "ab", axis=1),
        node("Concat", "b a", "ba", axis=1),
        node("Equal", "ab blank", "is_blank"),
        node("Where", "is_blank filler ab", "filled"),
        node("Concat", "ba filled", "all", axis=0),
        node("ml.ArrayFeatureExtractor", "all columns", "picked"),
        node("Transpose", "picked", "turned"),
        node("Equal", "a b", "alike"),
        node("ml.LabelEncoder", "all", "codes", keys_strings=["missing", "new", "a"], values_int64s=[1, 2, 3]),
        node("Shape", "turned", "shape"),
        node("Gather", "b zero", "row"),
        node("Squeeze", "row", "scalar"),
    ]
    constants = {"blank": strings(""), "filler": strings("missing"), "columns": [2, 0], "zero": 0}
    model = model_of(nodes, feeds, "turned alike codes shape scalar", **constants)
    agreeing(model, feeds, {name: value[1:] for name, value in feeds.items()})


TOKENIZERS = [
    {"tokenexp": "[a-zA-Z0-9_]+"},
    {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 3, "mark": 1},
    {"tokenexp": r"\b(\w)\w+\b"},
    {"tokenexp": r"\b\w\w+\b"},
    {"tokenexp": r"\b[a-z']{2,}\b"},
    {"separators": ["[.]", r"\,", "ï", "\n"]},
    {"tokenexp": r"a|ab|\pL{3}"},
    {"tokenexp": "a*"},
    {"tokenexp": "."},
    {"separators": [""], "mark": 1},
    {"separators": [" ", "[.,]", "ab?"]},
    {"separators": [" +"], "mincharnum": 2},
]


@pytest.mark.parametrize("attributes", TOKENIZERS, ids=str)
def test_tokens(attributes):
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes
    check("ms.Tokenizer", SENTENCES.reshape(-1, 1), SENTENCES[1:2, None], **attributes)


def test_no_pattern_takes_exponential_time():
    """Python's own engine would never finish either."""
    text, attributes = ["a" * 100], {"mark": 0, "mincharnum": 1, "pad_value": "#"}
    assert build(single("RegexFullMatch", WORDS, pattern="(a+)+b"))(text).tolist() == [False]
    assert build(single("ms.Tokenizer", WORDS, tokenexp="(a|aa)+b", **attributes))(text).shape == (1, 0)


def test_stop_words_splitting_and_joining():
    attributes = {"stopwords": ["A", "é"], "case_change_action": "UPPER", "locale": "C.UTF-8"}
    check("StringNormalizer", strings("a", "Éa", "É", "b"), strings("a", "A"), **attributes)
    nodes = [
        node("StringConcat", "x end", "joined"),
        node("StringSplit", "joined", "y counts", delimiter="a", maxsplit=2),
    ]
    agreeing(model_of(nodes, {"x": SENTENCES}, "joined y counts", end=strings("a!")), {"x": SENTENCES})


@pytest.mark.parametrize("x", [np.append(WORDS, SENTENCES), np.int32([[0, -7]]), normal(19), np.int64([1 << 40, -1])])
def test_hashes(x):
    check("ms.MurmurHash3", x, seed=42, positive=x.ndim - 1)


def test_numbers_are_read_from_strings():
    check("Cast", strings("1.5", "-2e3", "INF", "NaN"), to=TensorProto.FLOAT)
    whole = check("Cast", strings("9007199254740993", "-4"), to=TensorProto.INT64)
    with pytest.raises(kiln.InputError, match="Node 'Cast:y' got a string that is no number of type int64"):
        whole(["four"])


def test_maps():
    check("ml.DictVectorizer", {"b": 1.0, "z": 2.0, "é": 3.0}, {"z": 1.0}, string_vocabulary=["é", "a", "b"])
    check("ml.CastMap", {5: 1.5, 1: -2.5}, cast_to="TO_INT64")
    check("ml.CastMap", {9: 1.5, 1: 2.0, 3: 4.0}, map_form="SPARSE", max_map=5)
    check("ml.ZipMap", normal(3), classlabels_int64s=[5, 1, 3])
    for width in 1, 2, 3, 20:
        check("ml.ZipMap", normal(50, width), normal(1, width), classlabels_strings=[f"{n}é" for n in range(width)])


def test_maps_of_strings():
    """ONNX Runtime's Python interface cannot feed these."""
    given = {7: "1.5", 1: "2"}
    assert build(single("ml.DictVectorizer", given, int64_vocabulary=[1, 2, 7]))(given).tolist() == [["2", "", "1.5"]]
    assert build(single("ml.CastMap", given))(given).tolist() == [[2, 1.5]]
    assert build(single("ml.CastMap", given, cast_to="TO_STRING"))(given).tolist() == [["2", "1.5"]]


def test_features_are_joined():
    feeds = {"a": normal(3, 4), "b": normal(3, 1)}
    agreeing(model_of([node("ml.FeatureVectorizer", "a b", "y", inputdimensions=[3, 2])], feeds, "y"), feeds)


def test_a_body_may_read_the_strings_around_it():
    def branch(*nodes):
        return helper.make_graph(nodes, "branch", [], [helper.make_empty_tensor_value_info(nodes[-1].output[0])])

    then = branch(node("RegexFullMatch", "x", "matches", pattern="a.?"))
    otherwise = branch(node("Constant", "", "b", value_string="b"), node("Equal", "x b", "is_b"))
    feeds = {"x": WORDS, "c": np.array(True)}
    model = model_of([node("If", "c", "y", then_branch=then, else_branch=otherwise)], feeds, "y")
    agreeing(model, feeds, feeds | {"c": np.array(False)})
    same = branch(node("Identity", "x", "same"))
    with pytest.raises(kiln.UnsupportedError, match=r"Node 'If:y' .* has a body that gives strings"):
        build(model_of([node("If", "c", "y", then_branch=same, else_branch=same)], feeds, "y"))


REFUSED = {
    "gets strings or maps, which this operator cannot take": ("Relu", WORDS, {}),
    "needs strings, but got numbers": ("StringSplit", normal(2), {}),
    "needs a map, but got strings": ("ml.DictVectorizer", WORDS, {"string_vocabulary": ["a"]}),
    "looks up strings among numbers": ("ml.OneHotEncoder", WORDS, {"cats_int64s": [1]}),
    "has 2 keys for 1 values": ("ml.CategoryMapper", WORDS, {"cats_strings": ["a", "b"], "cats_int64s": [1]}),
    "got 4 scores for 1 labels": ("ml.ZipMap", normal(1, 4), {"classlabels_int64s": [1]}),
    "which RE2 refuses: missing \\)": ("RegexFullMatch", WORDS, {"pattern": "(a"}),
    "which RE2 refuses: .*repetition": ("RegexFullMatch", WORDS, {"pattern": "((a{999}){999}){999}"}),
    "type string, which is not supported": ("Cast", normal(2), {"to": TensorProto.STRING}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused(message):
    op_type, x, attributes = REFUSED[message]
    with pytest.raises((kiln.ModelError, kiln.UnsupportedError), match=f"^Node '.*{message}"):
        build(single(op_type, x, **attributes))
