"""Reads a model's tokeniser, chat template and generation settings, from GGUF metadata or a Hugging Face folder."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.frontends.decoder.fields import parse_json
from tensorkiln.frontends.decoder.gguf_tokenizer import Metadata, TokenType, added_token, tokenizer_of
from tensorkiln.frontends.decoder.text_spec import TextSpec
from tensorkiln.frontends.decoder.token_index import TokenIndex

#: Special tokens that end a turn or a text. A GGUF file seldom lists them all, nor does every folder.
_ENDINGS = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>", "<eos>"}
)
#: Added tokens that mark out turns, which some files do not flag as special.
_MARKER = re.compile(r"<[|\uff5c].*[|\uff5c]>|<(start|end)_of_turn>|<eos>")
_GGUF_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
#: By `generate`'s names, which are also those of transformers.
_GGUF_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def text_spec_of_gguf(metadata: Mapping[str, Any]) -> TextSpec:
    """Values are strings, numbers, lists of strings, and lists or arrays of numbers."""
    fields = Metadata(metadata)
    if fields.get("tokenizer.ggml.model", str, "none") in ("none", "no_vocab"):
        return TextSpec()
    named = {name: fields.token_id(key) for name, key in _GGUF_SPECIAL_TOKENS.items()}
    ends = [fields.token_id(key) for key in ("eos", "eot", "eom")]
    ends += [
        fields.ids[text]
        for text in _ENDINGS
        if text in fields.ids and fields.types[fields.ids[text]] != TokenType.NORMAL
    ]
    special = {name: fields.tokens[token] for name, token in named.items() if token is not None}
    try:
        tokenizer = _indexed(tokenizer_of(fields), special.values())
    except ValueError as error:
        raise ModelError(f"the file's vocabulary is inconsistent: {error}.") from error
    return TextSpec(
        tokenizer=tokenizer,
        chat_template=fields.get("tokenizer.chat_template", str, "") or None,
        special_tokens=special,
        end_ids=_distinct(ends),
        sampling=_numbers(
            {name: fields.get(f"general.sampling.{key}", float, None) for name, key in _GGUF_SAMPLING.items()}
        ),
    )


def text_spec_of_folder(path: str | os.PathLike[str]) -> TextSpec:
    """The folder is Hugging Face's, or ONNX Runtime GenAI's, which keeps the same files for its tokeniser."""
    folder = Path(path)
    try:
        return _read_folder(folder)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise ModelError(
            f"the tokeniser's or the generation's settings in '{folder}' are not as transformers writes them: "
            f"{type(error).__name__}: {error}."
        ) from error


def _read_folder(folder: Path) -> TextSpec:
    tokenizer, model, genai = (_document(folder / f"{name}.json") for name in ("tokenizer", "config", "genai_config"))
    settings = _document(folder / "special_tokens_map.json") | _document(folder / "tokenizer_config.json")
    generation = _document(folder / "generation_config.json") or genai.get("search", {})
    special = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    stated = generation.get("eos_token_id", (genai.get("model") or model).get("eos_token_id"))
    ends = list(stated) if isinstance(stated, list) else [stated]
    if tokenizer:
        added = _complete(tokenizer, settings)
        ends += [added[text] for text in _ENDINGS | {special.get("eos_token")} if text in added]
    return TextSpec(
        tokenizer=_indexed(tokenizer, special.values()) if tokenizer else b"",
        chat_template=_template(folder, settings),
        special_tokens=special,
        end_ids=_distinct(ends),
        sampling=_numbers(
            {
                name: generation.get(name)
                for name in _GGUF_SAMPLING
                if generation.get("do_sample") or name == "repetition_penalty"
            }
        ),
    )


def _complete(tokenizer: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, int]:
    """Adds the tokens that only the settings list, and switches off what would cut, pad or vary a prompt.

    Gives the ids of all added tokens.
    """
    tokenizer.update(truncation=None, padding=None)
    if tokenizer["model"].get("dropout"):
        tokenizer["model"]["dropout"] = None
    added = {token["content"]: token for token in tokenizer.get("added_tokens", [])}
    for number, token in (settings.get("added_tokens_decoder") or {}).items():
        added.setdefault(token["content"], added_token(int(number), token["content"], special=False) | token)
    tokenizer["added_tokens"] = sorted(added.values(), key=lambda token: int(token["id"]))
    return {text: token["id"] for text, token in added.items()}


def _template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return _text(file)
    template = settings.get("chat_template") or _document(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if not isinstance(template, str | None):
        raise TypeError("chat_template is not a string")
    return template


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot read '{file}' as UTF-8 text: {error}.") from error


def _document(file: Path) -> dict[str, Any]:
    return parse_json(memoryview(_text(file).encode()), f"'{file}'").values if file.exists() else {}


def _indexed(tokenizer: dict[str, Any], special: Collection[str]) -> bytes:
    for token in tokenizer["added_tokens"]:
        if token["special"] or token["content"] in special or _MARKER.fullmatch(token["content"]):
            # Found before the text is normalised, which is what lets a message escape one.
            token.update(special=True, normalized=False)
    return TokenIndex.of(tokenizer).to_bytes()


def _distinct(ids: Iterable[int | None]) -> tuple[int, ...]:
    return tuple(sorted({int(token) for token in ids if token is not None and token >= 0}))


def _numbers(settings: Mapping[str, Any]) -> dict[str, float]:
    """Rounded, since a GGUF file holds them in fp32."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name, value in given.items():
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise ModelError(f"the model's generation settings give {name} as {value!r:.80}, which is not a number.")
    return {name: max(int(value), 0) if name == "top_k" else round(value, 6) for name, value in given.items()}
