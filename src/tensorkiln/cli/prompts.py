"""A language model's inputs on the command line. Its tokens are given or made up, and the rest follow from them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from tensorkiln.cli.output import note
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError

if TYPE_CHECKING:
    from tensorkiln.api.model import Model
    from tensorkiln.language.decoder import Decoder

Prompt = Annotated[
    str | None,
    typer.Option("--prompt", metavar="TEXT", help="For a language model: a text, or a number of tokens to make up."),
]
Sequences = Annotated[
    int | None,
    typer.Option("--sequences", min=1, max=1024, metavar="N", help="For a language model: how many to run together."),
]

#: The tokens of a prompt that is made up for timing, and of one for looking at.
TIMED_LENGTH, SHOWN_LENGTH = 512, 64
_TOKENS = "tokens"


def decoder_of(model: Model, **options: object) -> Decoder | None:
    """None unless it is a language model. `options` are those of the command that only such a model takes."""
    specializer = model.specializer
    if specializer.default and specializer.executable.artifact.attachments:  # Others start without these imports.
        from tensorkiln.language.decoder import Decoder
        from tensorkiln.language.loading import is_language_model

        if is_language_model(specializer.executable.artifact):
            return Decoder(specializer.executable)
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"--{given[0]} is for language models, and this is not one.")
    return None


def prompt_tokens(
    decoder: Decoder, given: Mapping[str, Array], prompt: str | None, sequences: int | None, default_length: int
) -> Array:
    """`[sequences, length]`. One that is made up leaves at least half of the context free."""
    if others := given.keys() - {_TOKENS}:
        raise InputError(f"a language model takes --prompt or --input {_TOKENS}=..., and works out {min(others)!r}.")
    if given:
        if prompt is not None:
            raise InputError(f"give --prompt or --input {_TOKENS}=..., but not both.")
        tokens = np.atleast_2d(given[_TOKENS])
    elif prompt is not None and not (prompt.isascii() and prompt.isdigit()):
        from tensorkiln.language.loading import text_spec_of
        from tensorkiln.language.model import LanguageModel

        model = LanguageModel(decoder, text_spec_of(decoder.executable.artifact))
        tokens = np.array([model.tokenize(prompt)], np.int64)
    else:
        length = int(prompt[:18]) if prompt else max(min(default_length, decoder.context // 2), 1)
        if not 1 <= length <= decoder.context:
            raise InputError(f"--prompt asks for {length:,} tokens, but the model takes 1 to {decoder.context:,}.")
        tokens = np.random.default_rng(0).integers(decoder.vocabulary_size, size=(sequences or 1, length))
        note(f"Made up a prompt of {length:,} random tokens")
    return tokens.repeat(sequences, 0) if sequences and len(tokens) == 1 else tokens


def prompt_feeds(decoder: Decoder, tokens: Array) -> dict[str, Array]:
    """With an empty KV cache on the host, where the reference interpreter can read it."""
    feeds = decoder.feeds(tokens, np.arange(len(tokens)), np.zeros(len(tokens), np.int64))
    return {name: value if isinstance(value, np.ndarray) else value.numpy() for name, value in feeds.items()}


def profiled_feeds(decoder: Decoder, tokens: Array, *, is_decoding: bool) -> dict[str, Any]:
    """For the prompt, or for the step after it. The cache is just full, as a profile counts work by its capacity."""
    slots, length = np.arange(len(tokens)), tokens.shape[-1]
    decoder.context = min(length + is_decoding, decoder.context)
    if not is_decoding:
        return decoder.feeds(tokens, slots, np.zeros_like(slots))
    logits = decoder.forward(tokens, slots, np.zeros_like(slots))
    return decoder.feeds(logits.argmax(-1), slots, np.full_like(slots, decoder.context - 1))
