"""Word error rate (WER), or character error rate (CER) in scripts that put no spaces between words."""

import re
import unicodedata
from collections.abc import Sequence

import jiwer

_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_APOSTROPHE = "\N{RIGHT SINGLE QUOTATION MARK}"


def tokens_of(text: str) -> list[str]:
    """Case, punctuation, and marks such as `<s>` count for nothing."""
    plain = re.sub(r"<\S+?>", " ", unicodedata.normalize("NFKC", text).casefold().replace(_APOSTROPHE, "'"))
    spoken = "".join(" " if unicodedata.category(letter)[0] == "P" and letter != "'" else letter for letter in plain)
    words = re.sub(f"([{_UNSPACED}])", r" \1 ", spoken).split()
    return [bare for word in words if (bare := word.strip("'"))]


def count_errors(references: Sequence[str], transcripts: Sequence[str]) -> tuple[int, int]:
    """The substitutions, deletions and insertions in all, and the number of tokens in the references."""
    wanted, actual = ([" ".join(tokens_of(text)) for text in texts] for texts in (references, transcripts))
    alignment = jiwer.process_words(wanted, actual)
    missed = alignment.substitutions + alignment.deletions
    return missed + alignment.insertions, missed + alignment.hits
