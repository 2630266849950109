"""Turn free-form notes into JSON records with a small language model: one batch, each reply held to a schema.

Usage: python examples/extract_records.py [MODEL]
"""

import json
import sys
import time

import tensorkiln as kiln

MODEL = "hf:HuggingFaceTB/SmolLM2-360M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "city": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "city", "age"],
    "additionalProperties": False,
}
#: Every prompt starts with these, so they are computed once.
OPENING = [
    {"role": "system", "content": "Give the person's name, city and age from the note, as JSON."},
    {"role": "user", "content": "At 52, Tom Reed still cycles across Leeds every day."},
    {"role": "assistant", "content": '{"name": "Tom Reed", "city": "Leeds", "age": 52}'},
]
NOTES = [
    "Maria Silva, 34, runs a pottery in Lisbon.",
    "Our Osaka office has hired Kenji Mori, who is 41.",
    "Amara Okafor turned 28 last week, and celebrated at home in Lagos.",
    "The oldest runner in Oslo this year was Ingrid Berg, aged 79.",
]


def main(model: str) -> None:
    lm = kiln.language_model(model, precision="int8" if model == MODEL else None)
    start = time.perf_counter()
    replies = lm.batch(
        lm.chat([*OPENING, {"role": "user", "content": note}], json_schema=SCHEMA, temperature=0) for note in NOTES
    )
    seconds = time.perf_counter() - start
    for note, reply in zip(NOTES, replies, strict=True):
        print(f"{note}\n    {json.loads(reply.text)}")
    generated, reused = sum(len(reply.tokens) for reply in replies), sum(reply.cached_tokens for reply in replies)
    print(f"\n{generated} tokens in {seconds:.2f} s, with {reused} tokens of the prompts reused.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else MODEL)
