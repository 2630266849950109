"""Chat templates: a conversation as the text that the model was trained on, rendered as transformers does it."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from tensorkiln.errors import InputError, ModelError
from tensorkiln.language.sandbox import Sandbox, limited, size_of

#: What a template may make beside copies of its messages, in characters.
_ALLOWANCE = 1 << 24
_LONGEST_TEMPLATE = 1 << 18


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], escape: Callable[[str], str]) -> None:
        """`escape` is applied to every string that comes from the caller."""
        self._special_tokens, self._escape = special_tokens, escape
        if len(source) > _LONGEST_TEMPLATE:
            raise ModelError(f"the chat template has {len(source):,} characters. The limit is {_LONGEST_TEMPLATE:,}.")
        sandbox = Sandbox(
            {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        sandbox.globals.update(raise_exception=_refuse, strftime_now=strftime_now)
        try:
            with limited(_ALLOWANCE):
                self._render = sandbox.compiled(source)
        except TemplateSyntaxError as error:
            raise ModelError(f"the chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError, ValueError) as error:
            raise ModelError(f"the chat template cannot be compiled: {error}.") from None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """The text up to where the assistant's next reply starts."""
        if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
            raise InputError('messages must be a list of one or more, such as [{"role": "user", "content": "Hello"}].')
        try:
            given = self._plain({**variables, "messages": [_checked(*entry) for entry in enumerate(messages)]})
        except RecursionError:
            raise InputError("the messages are nested too deeply.") from None
        names = {"add_generation_prompt": True, "tools": None, "documents": None, **self._special_tokens, **given}
        try:
            # Some templates copy the text so far at each message.
            with limited(_ALLOWANCE + size_of(given) * (64 + 4 * len(messages))):
                return self._render(names)
        except InputError:
            raise
        except Exception as error:
            raise ModelError(f"the chat template failed on these messages: {error}.") from error

    def _plain(self, value: Any) -> Any:
        """A copy in JSON's types alone, so that the template can call no method of the caller's objects."""
        if isinstance(value, str):
            return self._escape(str.__str__(value))
        if isinstance(value, Mapping):
            return {self._plain(key): self._plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(item) for item in value]
        if value is None or type(value) in (bool, int, float):
            return value
        raise InputError(f"a chat template takes what JSON can hold, but it was given a {type(value).__name__}.")


def _checked(place: int, message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'message {place} must be a dictionary with a "role", such as "user", and a "content".')
    content = message.get("content")
    if isinstance(content, list | tuple):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise InputError(f"message {place} has a part that is not text, and the model takes only text.")
        # Joined before it is escaped, or two parts could spell a special token between them.
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise InputError(f'the "content" of message {place} must be a string, but it is {type(content).__name__}.')
    return {key: value for key, value in {**message, "content": content}.items() if value is not None}


class _Generation(Extension):
    """`{% generation %}` marks the assistant's part for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def strftime_now(pattern: str) -> str:
    return time.strftime(pattern)


def _refuse(message: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message!s:.500}")
