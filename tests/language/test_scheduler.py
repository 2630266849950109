"""However replies share the batch, or are interrupted, each gets the tokens that it would get alone."""

import itertools
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.language import scheduler
from tests.language.fakes import fake_model, greedy, hashed, ids

PROMPTS = [[10 + n] * (3 + n) for n in range(8)]


def start(model, prompt, count=12):
    return model.generate(prompt, max_tokens=count, temperature=0)


@pytest.mark.parametrize("max_batch", [1, 3, 8])
def test_a_batch(max_batch):
    model, decoder = fake_model(max_batch=max_batch)
    replies = model.batch(start(model, prompt, 5 + 2 * n) for n, prompt in enumerate(PROMPTS))
    assert list(map(ids, replies)) == [greedy(prompt, 5 + 2 * n) for n, prompt in enumerate(PROMPTS)]
    assert max(rows for rows, _ in decoder.shapes) == len(decoder.slots) == max_batch
    computed = sum(rows * length for rows, length in decoder.shapes)
    assert computed == sum(len(reply.prompt_ids) + len(reply.tokens) - 1 for reply in replies)


@pytest.mark.parametrize("max_batch", [2, 8])
def test_interleaved_replies_share_steps(max_batch):
    model, decoder = fake_model(max_batch=max_batch)
    steps = list(zip(*(start(model, prompt, 30) for prompt in PROMPTS), strict=True))
    assert [ids(tokens) for tokens in zip(*steps, strict=True)] == [greedy(prompt, 30) for prompt in PROMPTS]
    assert max(rows for rows, _ in decoder.shapes) == max_batch
    assert decoder.shapes.count((max_batch, 1)) > 20


def test_threads_share_steps():
    model, decoder = fake_model()
    decoder.hook = lambda _: time.sleep(0.001)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda prompt: ids(start(model, prompt, 40)), PROMPTS))
    assert replies == [greedy(prompt, 40) for prompt in PROMPTS]
    assert max(rows for rows, _ in decoder.shapes) > 1


def test_nothing_is_computed_that_nobody_reads():
    model, decoder = fake_model()
    reply = start(model, [5, 6], 1000)
    assert not decoder.shapes
    next(reply), next(reply)
    assert decoder.shapes == [(1, 2), (1, 1)]
    ids(start(model, [7], 50))
    assert decoder.shapes.count((2, 1)) <= 4


@pytest.mark.parametrize("leave", [lambda replies: replies[0].close(), list.clear])
def test_an_abandoned_reply_frees_its_slot(leave):
    model, decoder = fake_model()
    replies = [start(model, [5])]
    next(replies[0]), leave(replies)
    assert ids(start(model, [6])) == greedy([6], 12)
    assert len(decoder.slots) == 1


def test_a_long_prompt_lets_others_decode():
    model, decoder = fake_model()
    short, long = start(model, [5], 40), start(model, [6] * 1000, 2)
    next(short), model.batch([short, long])
    assert decoder.shapes[1:7] == [(1, 1), (1, 128)] * 3
    assert ids(long) == greedy([6] * 1000, 2)


def test_a_turn_reuses_the_conversation_so_far():
    model, decoder = fake_model()
    prompt = [5] * 50 + ids(start(model, [5] * 50)) + [6, 7]
    decoder.shapes.clear()
    reply = model.generate(prompt, max_tokens=12, min_p=1)
    assert (ids(reply), reply.cached_tokens, decoder.shapes[0]) == (greedy(prompt, 12), 61, (1, 3))


def test_a_repeatable_reply_reuses_only_what_was_computed_as_a_prompt():
    model, decoder = fake_model()
    prompt = [5] * 50 + ids(start(model, [5] * 50, 30)) + [6, 7]
    for cached in 50, 82 - 16:
        reply = start(model, prompt)
        assert (ids(reply), reply.cached_tokens) == (greedy(prompt, 12), cached)
    ids(start(model, [8] * 515, 1))
    assert decoder.shapes[-2:] == [(1, 499), (1, 16)]


def test_a_batch_computes_a_shared_prefix_once():
    model, decoder = fake_model()
    replies = model.batch(start(model, [5] * 100 + prompt * 6) for prompt in PROMPTS)
    assert list(map(ids, replies)) == [greedy([5] * 100 + prompt * 6, 12) for prompt in PROMPTS]
    assert ([reply.cached_tokens for reply in replies], decoder.copies) == ([0] + [100] * 7, 7)


@pytest.mark.parametrize("fault", ["raises", "nan"])
def test_a_bad_sequence_fails_alone(fault):
    def logits(tokens):
        if tokens[0] == 12 and len(tokens) == 9:
            if fault == "raises":
                raise kiln.DeviceError("out of memory")
            return hashed(tokens) * np.nan
        return hashed(tokens)

    model, _ = fake_model(logits)
    replies = model.batch(start(model, prompt) for prompt in PROMPTS)
    with pytest.raises(kiln.Error, match=r"out of memory|gave nan"):
        replies[2].text  # noqa: B018
    assert replies.pop(2).finish_reason == "error"
    assert list(map(ids, replies)) == [greedy(prompt, 12) for prompt in PROMPTS if prompt[0] != 12]


def test_any_order_of_events():
    model, _ = fake_model(max_batch=3)
    chance, running = random.Random(0), []
    for _ in range(1500):
        event = chance.random()
        if event < 0.15 or not running:
            prompt = [chance.choice([5, 6])] * chance.randint(1, 60) + [chance.choice([7, 8])] * chance.randint(0, 4)
            running.append((start(model, prompt, 99), prompt))
        elif event < 0.27:
            running.pop(chance.randrange(len(running)))
        elif event < 0.29:
            np.testing.assert_array_equal(model.logits([5, 5, 9])[-1], hashed([5, 5, 9]))
        elif (token := next((entry := chance.choice(running))[0], None)) is not None:
            assert token.id == hashed(entry[1]).argmax()
            entry[1].append(token.id)


def interrupted(function, line):
    """Raises KeyboardInterrupt before that many lines of the package have run. Says whether there were so many."""
    folder, lines = str(Path(scheduler.__file__).parent), itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(folder) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def test_ctrl_c_at_any_line_leaves_the_other_replies_right():
    model, _ = fake_model(max_batch=2)
    options = {"max_tokens": 6, "seed": 1, "json_schema": {"type": "string", "minLength": 99}, "frequency_penalty": 1}
    prompts = [[5] * 24 + [n] for n in (6, 7)]
    alone = ids(model.generate(prompts[0], **options))
    for line in itertools.count():
        model.logits([9]), model.logits([9])
        neighbor, reply = model.generate(prompts[0], **options), start(model, prompts[1], 2)
        first = next(neighbor).id
        was_interrupted = interrupted(lambda: list(reply), line)
        assert [first, *ids(neighbor)] == alone, line
        assert ids(start(model, prompts[1], 2)) == greedy(prompts[1], 2), line
        if not was_interrupted:
            break
    assert line > 300
