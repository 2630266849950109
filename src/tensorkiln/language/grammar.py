"""Constrained decoding: llguidance says, at each step, which tokens keep a reply within a JSON schema."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.frontends.decoder.token_index import TokenIndex


class Grammars:
    """Holds the vocabulary as a trie, which takes up to a second to build, for all of a model's schemas."""

    def __init__(self, index: TokenIndex, size: int, end_ids: Sequence[int]) -> None:
        if not end_ids:
            raise UnsupportedError("json_schema needs a token that ends a reply, and this model names none.")
        self._size = size
        try:
            self._vocabulary = LLTokenizer(json.dumps(index.whole()), max(size, len(index)), list(end_ids))
        except ValueError as error:
            raise UnsupportedError(f"json_schema cannot be used with this model's tokeniser: {error}") from error

    def of_schema(self, schema: Mapping[str, Any] | str) -> Constraint:
        try:
            schema = json.loads(schema) if isinstance(schema, str) else schema
            if not isinstance(schema, Mapping):
                raise TypeError(f"it is a {type(schema).__name__}")
            # llguidance's own keyword could switch checks off.
            text = json.dumps({key: value for key, value in schema.items() if key != "x-guidance"}, allow_nan=False)
            # Given the choice, a small model may write white space for ever.
            grammar = LLMatcher.grammar_from_json_schema(
                text, {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            )
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"json_schema must be a JSON schema, as a dictionary or as text: {error}.") from None
        return Constraint(_checked(LLMatcher(self._vocabulary, grammar, log_level=0)), self._size)


class Constraint:
    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._start, self._size = matcher, size
        self._progress: tuple[LLMatcher, int] | None = None

    def __call__(self, reply: list[int]) -> Array:
        """A mask of the tokens that may follow these."""
        # Taken away meanwhile, so that an interruption leaves no matcher that is ahead of its count.
        progress, self._progress = self._progress, None
        matcher, consumed = progress or (self._start.deep_copy(), 0)
        matcher.consume_tokens(reply[consumed:])
        bits = matcher.compute_bitmask()
        self._progress = _checked(matcher), len(reply)
        return np.unpackbits(np.frombuffer(bits, np.uint8), count=self._size, bitorder="little").view(bool)


def _checked(matcher: LLMatcher) -> LLMatcher:
    if matcher.is_error():
        # The later lines are its parser's state.
        raise InputError(f"a reply cannot be held to this json_schema: {matcher.get_error().splitlines()[0]:.500}")
    return matcher
