"""Samplers draw from the distribution that a plain float64 computation gives."""

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.language.sampling import Choice, Sampler, Sampling

LOGITS = np.random.default_rng(0).normal(0, 1, 5003).astype(np.float32)
LOGITS[[3, 700, 701, 2600, 5002]] = 9, 8.5, 8, 7, 9.5


def softmax(scores):
    weights = np.exp(scores - scores.max(), dtype=np.float64)
    return weights / weights.sum()


def expected(temperature=0.7, top_k=0, top_p=1, min_p=0):
    order = np.argsort(-LOGITS)[: top_k or None]
    shares = softmax(LOGITS[order] / temperature)
    kept = (shares.cumsum() - shares <= top_p) & (shares >= min_p * shares[0])
    return np.bincount(order[kept], shares[kept] / shares[kept].sum(), len(LOGITS))


def choose(logits=LOGITS, prompt=(), reply=(), **settings):
    return Sampler(Sampling(**settings), prompt).choose(logits, [Choice(token, 0.0) for token in reply])


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 0.05},
        {"temperature": 0.7},
        {"temperature": 1.3},
        {"top_k": 3},
        {"top_k": 40, "temperature": 3},
        {"top_k": 99999},
        {"top_p": 0.7},
        {"top_p": 0},
        {"top_p": 0.5, "temperature": 2},
        {"min_p": 0.1},
        {"top_k": 4, "top_p": 0.9, "min_p": 0.2, "temperature": 1.5},
    ],
    ids=str,
)
def test_the_distribution(settings):
    shares, count = expected(**settings), 1500
    drawn = np.bincount([choose(seed=seed, **settings).id for seed in range(count)], minlength=len(LOGITS)) / count
    assert not drawn[shares == 0].any()
    # Kolmogorov and Smirnov's bound, at a level of 0.001.
    assert np.abs(drawn.cumsum() - shares.cumsum()).max() < 1.95 / count**0.5


def test_logprobs_are_the_models_own():
    choice, logprobs = choose(temperature=5, top_logprobs=3, logit_bias={9: 100}, seed=0), np.log(softmax(LOGITS))
    assert choice.id == 9
    assert choice.logprob == pytest.approx(logprobs[9], abs=1e-5)
    assert choice.alternatives == tuple((n, pytest.approx(logprobs[n], abs=1e-5)) for n in (5002, 3, 700))


def test_penalties():
    assert choose(temperature=0).id == 5002
    assert choose(prompt=[5002], reply=[3, 3], temperature=0, repetition_penalty=1.2).id == 700
    assert choose(-np.arange(1, 3, dtype=np.float32), [0], temperature=0, repetition_penalty=3).id == 1
    assert choose(prompt=[3], reply=[5002], temperature=0, presence_penalty=0.6).id == 3
    assert choose(reply=[5002] * 2, temperature=0, presence_penalty=0.3).id == 5002
    assert choose(reply=[5002] * 2, temperature=0, frequency_penalty=0.3).id == 3


def test_extreme_logits():
    logits = np.array([-np.inf, 1e30, -1e30], np.float32)
    assert {choose(logits, temperature=t, top_p=0.99)[:2] for t in (0, 1e-9, 1e-6, 1, 1e6)} == {(1, 0.0)}
    with pytest.raises(kiln.ModelError, match="gave nan"):
        choose(np.array([1, np.nan], np.float32))
