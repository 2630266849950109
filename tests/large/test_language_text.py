"""SmolLM2's tokens beside Hugging Face's, and its replies as a user gets them."""

import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers

import tensorkiln as kiln
from benchmarks.workloads.language import smollm2_folder
from tests.language.vocabularies import AWKWARD

pytestmark = pytest.mark.large

QUESTIONS = ["What is the capital of France?", "Name three colours.", "Explain this: " + "clay and fire, " * 150]


@pytest.fixture(scope="module")
def model():
    return kiln.language_model(smollm2_folder("135M"), precision="int8")


def asking(question):
    return [{"role": "user", "content": question}]


def test_tokens_are_hugging_faces(model):
    from transformers import PreTrainedTokenizerFast

    reference = tokenizers.Tokenizer.from_file(str(smollm2_folder("135M") / "tokenizer.json"))
    templated = PreTrainedTokenizerFast.from_pretrained(smollm2_folder("135M"))
    for text in [*AWKWARD, Path(__file__).read_text(encoding="utf-8")]:
        assert model.tokenize(text) == reference.encode(text).ids
        expected = templated.apply_chat_template(asking(text), add_generation_prompt=True)["input_ids"]
        assert model.chat(asking(text)).prompt_ids == expected


def test_a_reply_repeats_whatever_else_runs(model):
    alone = [list(model.chat(asking(question), seed=1, max_tokens=40)) for question in QUESTIONS]
    assert "Paris" in model.chat(asking(QUESTIONS[0]), temperature=0, max_tokens=40).text
    model.logits([5] * 9)
    together = model.batch(model.chat(asking(question), seed=1, max_tokens=40) for question in QUESTIONS * 2)
    assert [reply.tokens for reply in together] == alone * 2


def test_the_example():
    example = Path(__file__).parents[2] / "examples" / "extract_records.py"
    printed = subprocess.check_output([sys.executable, example], text=True)
    assert "{'name': 'Maria Silva', 'city': 'Lisbon', 'age': 34}" in printed
