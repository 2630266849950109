"""What each model is calibrated on. Where accuracy is measured, it is on other data than this."""

from collections.abc import Callable

import numpy as np

from benchmarks.workloads import conformer, material, text, vision
from benchmarks.workloads.workload import Feeds, Workload

#: The cat is left out, since it is the picture that is timed and checked.
_PHOTOGRAPHS = {"coffee.png": 400, "astronaut.png": 512, "rocket.jpg": 427, "motorcycle_left.png": 500}
#: Well-formed sentences alone do not show the ranges that short or odd texts reach.
_OTHER_TEXTS = (
    "My flight was cancelled, so I took the night train to Vienna.",
    "def parse(text): return json.loads(text)",
    "Insulin lowers the level of glucose in the blood.",
    "What is the capital of Australia?",
    "The court ruled on 14 March 2019 that the contract was void.",
    "lol that movie was sooo bad!!!",
    "Glaciers",
    "Add two cups of rice, bring to the boil, and simmer with the lid on.",
    "SELECT name FROM users WHERE age > 30;",
    "ugh, mondays",
    "Photosynthesis",
    "The striker scored twice in the second half.",
    "Please reset my password",
)


def _crops(count: int = 24) -> list[Feeds]:
    random, samples = np.random.default_rng(0), []
    for number in range(count):
        name, height = list(_PHOTOGRAPHS.items())[number * len(_PHOTOGRAPHS) // count]
        side = random.integers(height // 2, height)
        left, top = random.integers(0, height - side, 2)
        crop = material.pixels(name, 224, 224, (left, top, left + side, top + side))
        samples.append({"pixel_values": vision.imagenet_normalized(crop[None])})
    return samples


def _sentences() -> list[Feeds]:
    texts = [*material.SENTENCES, " ".join(material.SENTENCES), *_OTHER_TEXTS]
    rows = [np.array([material.tokenize(text.MINILM, each)], np.int64) for each in texts]
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids} for ids in rows]


def _synthetic_speech() -> list[Feeds]:
    from examples.speech.wav2vec2 import normalized

    return [{"input_values": normalized(material.synthesize(sentence))} for sentence in material.SENTENCES]


_SAMPLES: dict[str, Callable[[], list[Feeds]]] = {
    "resnet50": _crops,
    "minilm-16": _sentences,
    "minilm-128": _sentences,
    "wav2vec2": _synthetic_speech,
    "conformer": lambda: conformer.encoder_steps(start=8, seconds=8),
}


def samples_for(workload: Workload) -> list[Feeds]:
    return _SAMPLES.get(workload.name, workload.samples)()
