"""Operators on text: normalising, splitting, matching and hashing strings, and counting their n-grams.

The work on the characters is done in Python before the call, for all the strings that could reach a node. The graph
then picks the results of those that do.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.onnx.control.strings import Text, with_shared_pools
from tensorkiln.frontends.onnx.node import SourceNode, require_rank
from tensorkiln.frontends.onnx.operators.tabular import as_numbers, one_column_of
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.arithmetic import bitcast
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.indexing import scatter
from tensorkiln.ops.special.hashing import MurmurHash
from tensorkiln.ops.special.lookup import lookup
from tensorkiln.ops.special.scan import flat_nonzero
from tensorkiln.runtime.text import compiled
from tensorkiln.sizes import Symbol

_GUESSED_TOKENS = 64


def _with_case(node: SourceNode, text: Text, *, to_upper: bool) -> Text:
    (pool,) = node.edges.run("change_case", [text], [text.pooled], to_upper=to_upper)
    return Text(text.places, (pool,))


@converter(
    "StringNormalizer",
    takes_strings=True,
    limits="Case follows Unicode's default rules, as in Python, whatever `locale` says.",
    ignorable=["locale"],
)
def normalize(node: SourceNode, text: Text) -> Text:
    require_rank(text.places, "strings", 1, 2)
    words, is_exact = node.texts("stopwords", []), node.flag("is_case_sensitive")
    action = node.choice("case_change_action", ("LOWER", "UPPER", "NONE"), "NONE")
    changed = text if action == "NONE" else _with_case(node, text, to_upper=action == "UPPER")
    if not words:
        return changed
    leading = text.places.shape[:-1]
    ops.require_equal(sizes.product(leading), 1, "drops words from just {1} row of strings, but got {0}")
    compared = text if is_exact else _with_case(node, text, to_upper=False)
    (table,) = node.edges.run("is_among", [compared], [BOOL], words=words if is_exact else list(map(str.lower, words)))
    kept = flat_nonzero(ops.elementwise("not", compared.read(table)), f"{node.name} count")
    # If none is kept, one empty string is.
    changed, empty = with_shared_pools([changed, node.edges.constant([""])])
    places = ops.concat([ops.take(ops.reshape(changed.places, [changed.places.count]), kept, 0), empty.places], 0)
    count = sizes.maximum(kept.count, 1)
    return Text(ops.reshape(ops.narrow(places, 0, 0, count), [*(1 for _ in leading), count]), changed.pools)


def _checked_pattern(pattern: str) -> str:
    try:
        compiled(pattern)
    except ValueError as error:
        raise ModelError(f"has the pattern {pattern[:80]!r}, which RE2 refuses: {str(error)[:120]}") from None
    return pattern


@converter("RegexFullMatch", takes_strings=True)
def match(node: SourceNode, text: Text) -> Tensor:
    return text.read(*node.edges.run("matches", [text], [BOOL], pattern=_checked_pattern(node.text("pattern"))))


@converter(
    "StringConcat",
    takes_strings=True,
    limits="Both sides must have one shape, or one must be a single string. Neither may be gathered or sliced before.",
)
def join(node: SourceNode, left: Text, right: Text) -> Text:
    if not left.is_in_order or not right.is_in_order:
        raise UnsupportedError("joins strings that other nodes have selected or rearranged, which is not supported")
    shape = ops.broadcast_shape(left.places.shape, right.places.shape)
    count = sizes.product(shape)
    for side in left.places, right.places:
        fits = sizes.any_of([sizes.equals(side.count, count), sizes.equals(side.count, 1)])
        ops.require(fits, "can broadcast only a single string, but got {0} for a result of {1}", side.count, count)
    return Text.of(node.edges.run("join", [left, right], [count])[0], shape)


def _pieces(node: SourceNode, function: str, text: Text, **keywords: Any) -> tuple[Text, Tensor]:
    """Each string's pieces along a new last axis, padded to the most that any has; and how many each has."""
    pool, starts = node.edges.run(function, [text], [None, INT64], **keywords)
    first = text.read(starts)
    counts = ops.subtract(ops.take(starts, ops.add(text.places, 1), 0), first)
    most = ops.maximum(ops.reduce("maximum", counts, range(counts.rank)), 0)
    steps = ops.iota(ops.read_size(most, Symbol(f"{node.name} pieces", guess=_GUESSED_TOKENS)))
    is_piece = ops.less(steps, ops.unsqueeze(counts, counts.rank))
    return Text(ops.select(is_piece, ops.add(ops.unsqueeze(first, first.rank), steps), 0), (pool,)), counts


@converter("StringSplit", takes_strings=True)
def split(node: SourceNode, text: Text) -> tuple[Text, Tensor]:
    return _pieces(node, "split", text, delimiter=node.text("delimiter", ""), most=node.integer("maxsplit", -1))


@converter("Tokenizer", domain=MICROSOFT, takes_strings=True)
def tokenize(node: SourceNode, text: Text) -> Text:
    require_rank(text.places, "strings", 1, 2)
    pattern, separators = node.text("tokenexp", ""), node.texts("separators", [])
    if bool(pattern) == bool(separators):
        raise ModelError("needs either 'tokenexp' or 'separators'")
    if (shortest := node.integer("mincharnum")) < 1:
        raise ModelError(f"needs a 'mincharnum' of 1 or more, but it is {shortest}")
    if pattern == "." or separators == [""]:
        pattern, separators = "", []
    patterns = {"pattern": pattern and _checked_pattern(pattern), "separators": list(map(_checked_pattern, separators))}
    marks, padding = node.flag("mark"), node.text("pad_value")
    return _pieces(node, "tokenize", text, **patterns, shortest=shortest, marks=marks, padding=padding)[0]


@converter("MurmurHash3", domain=MICROSOFT, takes_strings=True)
def murmur_hash(node: SourceNode, x: Tensor | Text) -> Tensor:
    if isinstance(x, Text):
        words, starts, lengths = node.edges.run("encode", [x], [UINT32, INT64, INT64])
        starts, lengths = x.read(starts), x.read(lengths)
    elif (size := x.dtype.itemsize) in (4, 8):
        bits = bitcast(ops.reshape(x, [x.count, 1]), x.dtype.raw)
        halves = [ops.cast(ops.elementwise("shift_right", bits, shift), UINT32) for shift in range(0, 8 * size, 32)]
        stride = len(halves) + 1
        words = ops.reshape(ops.pad(ops.concat(halves, 1), [0, 0], [0, 1], 0), [x.count * stride])
        starts, lengths = ops.reshape(ops.multiply(ops.iota(x.count), stride), x.shape), ops.full(x.shape, size, INT64)
    else:
        raise ModelError(f"needs strings, or numbers of 32 or 64 bits, but got {x.type}")
    hashes = ops.apply(MurmurHash(node.integer("seed", 0) % 2**32), words, starts, lengths)
    return hashes if node.flag("positive", True) else bitcast(hashes, INT32)


@converter("TfIdfVectorizer", takes_strings=True, ignorable=["weights"])
def count_ngrams(node: SourceNode, given: Tensor | Text) -> Tensor:
    numbers, x = as_numbers(node, one_column_of(node, ints="pool_int64s", strings="pool_strings"), given)
    require_rank(x, "tokens", 1, 2)
    pool, columns = numbers.tolist(), node.integers("ngram_indexes")
    shortest, longest = node.integer("min_gram_length"), node.integer("max_gram_length")
    words = sorted(set(pool))
    prefixes, ends = _index_ngrams(pool, node.integers("ngram_counts"), columns, words)
    width = as_length(max(columns, default=-1) + 1, "a number of columns")
    rows = ops.cast(x if x.rank == 2 else ops.unsqueeze(x, 0), INT64)
    tokens = lookup(np.array(words, np.int64), np.arange(len(words)), rows, len(words))

    # One more axis holds the distances between the tokens of an n-gram.
    length, found = rows.shape[1], []
    distances = ops.add(ops.iota(sizes.clamp(node.integer("max_skip_count") + 1, 1, sizes.maximum(length, 1))), 1)
    tokens = ops.pad(tokens, [0, 0], [0, 1], len(words))
    keys, states = np.array(list(prefixes), np.int64), ops.scalar(0, INT64)
    for step in range(min(longest, len(node.integers("ngram_counts")))):
        starts = ops.unsqueeze(ops.iota(length), 1)
        positions = ops.minimum(ops.add(starts, ops.multiply(distances, step)), length) if step else starts
        wanted = ops.add(ops.multiply(states, len(words) + 1), ops.take(tokens, positions, 1))
        states = lookup(keys, np.array(list(prefixes.values()), np.int64), wanted, -1)
        if step + 1 >= shortest:
            own = lookup(np.array(list(ends), np.int64), np.array(list(ends.values()), np.int32), states, -1)
            found.append(ops.reshape(own, [own.shape[0], length * own.shape[2]]))
    counts = ops.full([rows.shape[0], width], 0, FLOAT32)
    if found and width:
        # What matches nothing adds 0 to the last column.
        hits = ops.concat(found, 1)
        counts = scatter(counts, [0, None], [hits], ops.cast(ops.less_equal(0, hits), FLOAT32), "add")

    mode = node.choice("mode", ("TF", "IDF", "TFIDF"))
    counts = ops.minimum(counts, 1) if mode == "IDF" else counts
    if mode != "TF" and (weights := node.numbers("weights", [])):
        counts = ops.multiply(counts, ops.with_shape(ops.constant(weights, FLOAT32), [width]))
    return counts if x.rank == 2 else ops.squeeze(counts, 0)


def _index_ngrams(
    pool: list[int], starts: list[int], columns: list[int], words: list[int]
) -> tuple[dict[int, int], dict[int, int]]:
    """A trie: the state that a state and a word lead to, from state 0; and the column of each n-gram's state."""
    numbers = {word: number for number, word in enumerate(words)}
    ngrams = [
        pool[first : first + length]
        for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=False), 1)
        for first in range(max(start, 0), min(end, len(pool)), length)
    ]
    if len(ngrams) != len(columns) or min(columns, default=0) < 0:
        raise ModelError(f"has {len(ngrams)} n-grams, but {len(columns)} columns for them, or a negative one")
    prefixes: dict[int, int] = {}
    ends = {}
    for ngram, column in zip(ngrams, columns, strict=True):
        state = 0
        for word in ngram:
            state = prefixes.setdefault(state * (len(words) + 1) + numbers[word], len(prefixes) + 1)
        ends[state] = column
    return prefixes, ends
