"""An exported program runs only on inputs that its graph is right for, however it was kept."""

import io

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import tensorkiln as kiln

AUTO = {0: Dim.AUTO}


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


class Choosy(torch.nn.Module):
    def forward(self, x, nested, *rest, last):
        a, b, c, d = (each.shape[0] for each in (x, nested["pair"][1], rest[0], last))
        tests = [a % 3 == 0, torch.sym_max(a, b) != 20, (c < 6) | (c / 4 > 2.6), d // 2 != c]
        return x + all(tests) + nested["pair"][1].sum() + rest[0].sum() + last.sum()


def arguments(a, b, c, d):
    return (torch.ones(a), {"pair": (None, torch.ones(b))}, torch.ones(c)), {"last": torch.ones(d)}


@pytest.mark.parametrize("strict", [False, True])
def test_guards_survive_both_kinds_of_file(strict, tmp_path):
    positional, named = arguments(6, 7, 4, 5)
    dynamic = {"x": AUTO, "nested": {"pair": (None, AUTO)}, "rest": (AUTO,), "last": AUTO}
    model = kiln.compile(
        reloaded(torch.export.export(Choosy(), positional, named, dynamic_shapes=dynamic, strict=strict))
    )
    for lengths in [(9, 2, 11, 3), (21, 20, 5, 30)]:
        positional, named = arguments(*lengths)
        assert_close(model(*positional, **named), Choosy()(*positional, **named))
    model.save(tmp_path / "choosy.kiln")
    artifact = kiln.load(tmp_path / "choosy.kiln")
    for lengths in [(7, 7, 4, 5), (6, 20, 4, 5), (6, 7, 10, 5), (6, 7, 4, 9)]:
        with pytest.raises(kiln.InputError, match="exported for sizes"):
            artifact(*(np.ones(length, np.float32) for length in lengths))


class Counted(torch.nn.Module):
    def forward(self, x, rows, three, odd):
        return x * odd if rows == x.shape[0] and three == 3 and odd % 2 == 1 else x


@pytest.mark.parametrize("keep", [lambda program: program, reloaded], ids=["live", "file"])
def test_integer_arguments_are_guarded(keep):
    x, dynamic = torch.ones(4), (AUTO, Dim.AUTO, Dim.AUTO, Dim.AUTO)
    model = kiln.compile(keep(torch.export.export(Counted(), (x, 4, 3, 5), dynamic_shapes=dynamic)))
    assert_close(model(torch.ones(6), 6, 3, 7), torch.full([6], 7.0))
    for numbers in [(5, 3, 5), (4, 2, 5), (4, 3, 6), (4, 3, -1)]:
        with pytest.raises(kiln.InputError):
            model(x, *numbers)


class Asserting(torch.nn.Module):
    def forward(self, x, count, other):
        torch._check(x.shape[0] % 2 == 0)
        torch._check((number := count.item()) <= 5)
        torch.sym_constrain_range(bounded := other.item(), min=3, max=9)
        return x * number + bounded


@pytest.mark.parametrize("is_deferred", [False, True])
def test_assertions_and_ranges_survive_a_file(is_deferred):
    def inputs(length, count, other):
        return torch.ones(length), torch.tensor(count), torch.tensor(other)

    options = {"dynamic_shapes": ({0: Dim.AUTO(min=4, max=10)}, None, None)}
    options["prefer_deferred_runtime_asserts_over_guards"] = is_deferred
    model = kiln.compile(reloaded(torch.export.export(Asserting(), inputs(6, 2, 4), **options)))
    assert_close(model(*inputs(8, 5, 9)), torch.full([8], 14.0))
    for numbers in [(7, 2, 4), (2, 2, 4), (12, 2, 4), (6, 6, 4), (6, 2, 2), (6, 2, 10)]:
        with pytest.raises(kiln.InputError):
            model(*inputs(*numbers))


@pytest.mark.parametrize("guard", ["L['input'].size()[0].bit_count() == 1", "L['other'].size()[0] == 4"])
def test_a_guard_that_cannot_be_checked_is_refused(guard):
    program = reloaded(torch.export.export(torch.nn.ReLU(), (torch.ones(4),), dynamic_shapes=(AUTO,)))
    program._guards_code.append(guard)
    with pytest.raises(kiln.UnsupportedError, match="cannot check"):
        kiln.compile(program)
