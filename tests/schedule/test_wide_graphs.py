"""Operators with very many operands: no kernel and no size grows with their number."""

import numpy as np
import pytest

from tensorkiln import ops, sizes
from tensorkiln.emit.llvm import functions
from tensorkiln.host.program import Launch
from tensorkiln.sizes import Symbol
from tests.library.networks import Compiled, random


def most_reads(compiled):
    return max(len(step.reads) for step in compiled.program.steps if isinstance(step, Launch))


@pytest.mark.parametrize(("count", "dispatches"), [(64, 1), (65, 5), (80, 6)])
def test_very_many_pieces_are_concatenated_in_runs(count, dispatches):
    compiled = Compiled(lambda *xs: ops.concat(xs, 1), *[(2, 1 + number % 2) for number in range(count)])
    assert len(compiled.kinds) == dispatches
    compiled.check()


def test_growing_concatenations_share_their_first_pieces():
    compiled = Compiled(lambda *xs: [ops.concat(xs[:count], 0) for count in range(30, 36)], *[(3,)] * 35)
    assert len(compiled.kinds) == 6 + 2
    assert most_reads(compiled) == 16
    compiled.check()


def test_a_wide_broadcast_nests_and_stays_shallow():
    symbols = [Symbol(f"n{number}") for number in range(600)]
    whole = 1
    for symbol in symbols:
        whole = sizes.broadcast(whole, symbol.size)

    def depth(size):
        return 1 + max(map(depth, sizes.as_atom(size).operands), default=0)

    assert len(sizes.as_atom(whole).operands) <= 32
    assert depth(whole) <= 5
    for symbol in symbols[::97]:
        assert sizes.broadcast(whole, symbol.size) == whole
        assert sizes.evaluate(whole, dict.fromkeys(symbols, 1) | {symbol: 7}) == 7


def test_each_size_of_a_wide_broadcast_is_checked(monkeypatch):
    monkeypatch.setattr(functions, "_MAX_BLOCK_LINES", 5)

    def network(total, *others):
        for x in others:
            total = ops.add(total, x)
        return total

    compiled = Compiled(network, *[("n",)] * 50)
    arrays = [random(5 if number % 7 == 3 else 1, seed=number) for number in range(50)]
    compiled.check(*arrays)
    for wrong in (0, 20, 49):
        with pytest.raises(Exception, match="to agree"):
            compiled.model(*arrays[:wrong], np.zeros(4, np.float32), *arrays[wrong + 1 :])
