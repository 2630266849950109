"""Reads the manual's Markdown: code blocks, links, headings and tables."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode

ROOT = Path(__file__).parent.parent


class Block(NamedTuple):
    language: str
    text: str
    #: The number, on its page, of the first line of `text`.
    line: int


class Table(NamedTuple):
    heading: str
    rows: list[dict[str, str]]


@dataclass(frozen=True)
class Page:
    path: Path

    @cached_property
    def _tokens(self) -> list[Token]:
        return MarkdownIt("commonmark").enable("table").parse(self.path.read_text(encoding="utf-8"))

    def _inline(self, *kinds: str) -> Iterator[Token]:
        return (child for token in self._tokens for child in token.children or () if child.type in kinds)

    def blocks(self) -> list[Block]:
        fences = (token for token in self._tokens if token.type in ("fence", "code_block"))
        return [Block(fence.info, fence.content, fence.map[0] + 2) for fence in fences]

    def code_spans(self) -> list[str]:
        return [span.content for span in self._inline("code_inline")]

    def links(self) -> list[str]:
        return [str(link.attrGet("href") or link.attrGet("src")) for link in self._inline("link_open", "image")]

    def anchors(self) -> set[str]:
        """As GitHub makes them."""
        headings = (text.content for start, text in pairwise(self._tokens) if start.type == "heading_open")
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    def tables(self) -> Iterator[Table]:
        heading = ""
        for node in SyntaxTreeNode(self._tokens).children:
            if node.type == "heading":
                heading = _plain(node)
            elif node.type == "table":
                names, *rows = ([_plain(cell) for cell in row] for part in node for row in part)
                yield Table(heading, [dict(zip(names, row, strict=True)) for row in rows])


def _plain(node: SyntaxTreeNode) -> str:
    return "".join(part.content for part in node.walk() if part.type in ("text", "code_inline"))


def pages() -> list[Page]:
    return [Page(path) for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))]
