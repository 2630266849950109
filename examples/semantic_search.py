"""Find the sentence that answers a question, with MiniLM compiled for this machine.

Usage: python examples/semantic_search.py ["a question of your own"]
"""

import statistics
import sys
import time
import timeit

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensorkiln as kiln

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MODEL_FILE = "onnx/model.onnx"
QUESTION = "How is clay made hard?"
SENTENCES = [
    "The night train to Vienna leaves from platform four.",
    "Firing in a kiln turns a soft pot into durable ceramic.",
    "Sourdough needs a lively starter and a slow rise.",
    "A compiler translates a program into machine code.",
    "Octopuses have three hearts and blue blood.",
    "The final was decided by a penalty in the last minute.",
]


def embed(model: kiln.Model, tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    """A unit vector for each text: the mean of its tokens' vectors."""
    encodings = tokenizer.encode_batch(texts)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    tokens = model(
        input_ids=[encoding.ids for encoding in encodings],
        attention_mask=mask,
        token_type_ids=[encoding.type_ids for encoding in encodings],
    )
    sums = (tokens * mask[:, :, None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def median_milliseconds(model: kiln.Model, tokenizer: Tokenizer, texts: list[str]) -> float:
    return 1000 * statistics.median(timeit.repeat(lambda: embed(model, tokenizer, texts), number=1, repeat=25))


def main(question: str) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    # `compile` would download the model itself; fetching it first keeps the network out of the timing.
    hf_hub_download(REPOSITORY, MODEL_FILE)

    start = time.perf_counter()
    model = kiln.compile(f"hf:{REPOSITORY}/{MODEL_FILE}")
    ready = time.perf_counter() - start

    scores = embed(model, tokenizer, SENTENCES) @ embed(model, tokenizer, [question])[0]
    ranking = np.argsort(-scores)
    print(f"Question: {question}\nAnswer:   {SENTENCES[ranking[0]]}\n")
    for index in ranking:
        print(f"  {scores[index]:5.2f}  {SENTENCES[index]}")

    print(f"\nModel ready in {ready:.2f} s (the first run compiles it, later ones load it from the cache)")
    print(f"Embedding the question: {median_milliseconds(model, tokenizer, [question]):.1f} ms")
    print(f"Embedding {len(SENTENCES)} sentences:  {median_milliseconds(model, tokenizer, SENTENCES):.1f} ms")


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or QUESTION)
