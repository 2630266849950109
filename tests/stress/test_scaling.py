"""Compiling takes work in proportion to a graph's size, whatever its form."""

import cProfile
import time

import pytest

from benchmarks.graph_forms import (
    FORMS,
    branches,
    chain_of_views,
    dense_network,
    elementwise_chain,
    feeds_for,
    many_ports,
    residual_network,
    transformer,
    wide_concat,
)
from tests.frontends.onnx.spelling import assert_agrees, build

TIMED_FORMS = [transformer, residual_network, elementwise_chain, chain_of_views, branches, many_ports, wide_concat]
forms = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)


@pytest.fixture(autouse=True)
def as_users_compile(monkeypatch):
    """Debug mode would build every kernel, and verify the graph."""
    monkeypatch.setenv("TENSORKILN_DEBUG", "0")


@forms
def test_each_form_is_right(form, monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEBUG", "1")
    model = form(FORMS[form])
    assert_agrees(model, feeds_for(model))


@forms
def test_four_times_the_size_takes_about_four_times_the_calls(form):
    def calls(count):
        model = form(count)
        with cProfile.Profile() as profile:
            build(model)
        return sum(entry.callcount for entry in profile.getstats())

    build(form(2))
    count = FORMS[form] // 2
    # A dense network has sixteen times the edges.
    assert calls(4 * count) < (6 if form is dense_network else 5) * calls(count)


@pytest.mark.stress
@pytest.mark.parametrize("form", TIMED_FORMS, ids=lambda form: form.__name__)
def test_ten_times_the_size_takes_about_ten_times_the_cpu(form, record_property):
    def seconds(count):
        model, start = form(count), time.process_time()
        build(model)
        return time.process_time() - start

    build(form(2))
    usual, large = seconds(FORMS[form]), seconds(10 * FORMS[form])
    record_property("seconds", f"{usual:.2f} and {large:.2f}")
    assert large < 15 * usual
