"""Damaged GGUF files and folders give a clear error or a model, quickly and in bounded memory."""

import json
import random
import shutil
from collections import Counter

import gguf

import tensorkiln as kiln
from benchmarks.workloads.seeded_gguf import Shape, write_seeded_gguf
from tests.frontends.decoder import tiny
from tests.frontends.decoder.genai_writer import genai_model, write_genai
from tests.frontends.decoder.running import network_of
from tests.stress.amounts import amounts, check_each, ending_a_hang, seeds
from tests.stress.mutations import FLOATS, INTEGERS, damaged_bytes, damaged_model
from tests.stress.test_fuzzing import bounded_memory  # noqa: F401

_VALUES = (*INTEGERS, *FLOATS, 10**400, None, True, "", "a\0", "../x", "yarn", "llama3", [], [[]], [0], {}, {"a": {}})
#: Reading is what damage can upset, and it is a hundred times as quick as compiling.
_RUN_ONE_IN = 50


def fuzz(damage, count, record_property):
    """`damage` takes a generator of random numbers, and gives a model's path."""
    outcomes = Counter()

    def check(seed):
        path = damage(random.Random(seed))
        try:
            with ending_a_hang(2):
                network_of(path)
            if seed % _RUN_ONE_IN == 0:
                with ending_a_hang():
                    model = kiln.language_model(path, threads=1)
                    assert model.logits([0]).shape == (1, model.vocabulary_size)
        except (kiln.ModelError, kiln.UnsupportedError) as error:
            outcomes[type(error).__name__] += 1
        else:
            outcomes["read"] += 1

    check_each(check, seeds(count))
    for name, times in outcomes.most_common():
        record_property(name, times)
    assert min(outcomes["read"], outcomes["ModelError"] + outcomes["UnsupportedError"]) > count / 50


def numbers_in(file):
    """The offset and the bytes of each count, length, type and value in front of a GGUF file's data, and its end."""
    reader = gguf.GGUFReader(file)
    places = []
    for field in (*reader.fields.values(), *(tensor.field for tensor in reader.tensors)):
        offset = field.offset
        for part in field.parts[:8]:
            if part.itemsize > 1:
                places += [(offset + n * part.itemsize, part.itemsize) for n in range(part.size)]
            offset += part.nbytes
    return places, reader.data_offset


@amounts(600, 12_000)
def test_a_damaged_gguf_file(count, tmp_path, record_property):
    files = [tiny.write_gguf(tmp_path / name, *tiny.converted(config), "Q8_0") for name, config in tiny.CASES.items()]
    files += [write_seeded_gguf(tmp_path / "seeded", Shape(1, 64, 64, 2, 1, vocabulary=300))] * 3
    originals = [(file.read_bytes(), *numbers_in(file)) for file in files]

    def damage(rng):
        content, places, end = rng.choice(originals)
        if rng.random() < 0.3:
            content = damaged_bytes(content[:end], rng) + content[end:]
        else:
            offset, size = rng.choice(places)
            old = int.from_bytes(content[offset : offset + size], "little")
            new = rng.choice([*INTEGERS, old - 1, old + 1, old * 2, old // 2, old ^ 1 << rng.randrange(8 * size)])
            content = content[:offset] + (new % 256**size).to_bytes(size, "little") + content[offset + size :]
        (path := tmp_path / "damaged.gguf").write_bytes(content)
        return path

    fuzz(damage, count, record_property)


def damaged_json(content, rng):
    inner = document = json.loads(content)
    while True:
        key = rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        if not (inner[key] and isinstance(inner[key], dict | list)) or rng.random() < 0.15:
            inner[key] = rng.choice(_VALUES)
            return json.dumps(document).encode()
        inner = inner[key]


def damage_file(file, rng):
    content = file.read_bytes()
    if rng.random() < 0.05:
        file.unlink()
    elif rng.random() < 0.25 or file.suffix not in (".json", ".safetensors"):
        file.write_bytes(damaged_bytes(content, rng))
    elif file.suffix == ".json":
        file.write_bytes(damaged_json(content, rng))
    else:
        end = 8 + int.from_bytes(content[:8], "little")
        header = damaged_json(content[8:end], rng)
        file.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])


@amounts(300, 6000)
def test_a_damaged_hugging_face_folder(count, tmp_path, record_property):
    originals = [tiny.write_folder(tmp_path / name, config, shards=2) for name, config in tiny.CASES.items()]

    def damage(rng):
        shutil.rmtree(folder := tmp_path / "damaged", ignore_errors=True)
        shutil.copytree(rng.choice(originals), folder)
        damage_file(rng.choice([*sorted(folder.iterdir()), *[folder / "config.json"] * 3]), rng)
        return folder

    fuzz(damage, count, record_property)


@amounts(300, 6000)
def test_a_damaged_genai_folder(count, tmp_path, record_property):
    originals = [genai_model(is_int4=is_int4)[0] for is_int4 in (False, True)]

    def damage(rng):
        write_genai(tmp_path, model := rng.choice(originals))
        if rng.random() < 0.3:
            damage_file(rng.choice(sorted(tmp_path.iterdir())), rng)
        else:
            (tmp_path / "model.onnx").write_bytes(damaged_model(model, rng).SerializeToString())
        return tmp_path

    fuzz(damage, count, record_property)
