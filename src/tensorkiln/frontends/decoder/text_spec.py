"""What a language model needs beside its weights, to turn text into tokens and back. A warm start imports this."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TextSpec:
    #: A stored `TokenIndex`. A model that has none takes and gives token ids alone.
    tokenizer: bytes = field(default=b"", repr=False)
    chat_template: str | None = field(default=None, repr=False)
    #: By the names under which a chat template knows them, such as `bos_token`.
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    #: The tokens that end a reply.
    end_ids: tuple[int, ...] = ()
    #: The publisher's settings, by the names of `generate`'s keywords.
    sampling: Mapping[str, float] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        """One line of JSON, and then the tokeniser as it is."""
        header = {name: value for name, value in vars(self).items() if name != "tokenizer"}
        return json.dumps(header).encode() + b"\n" + self.tokenizer

    @classmethod
    def from_bytes(cls, stored: bytes | memoryview) -> TextSpec:
        line, _, tokenizer = bytes(stored).partition(b"\n")
        header = json.loads(line)
        return cls(tokenizer, **header | {"end_ids": tuple(header["end_ids"])})
