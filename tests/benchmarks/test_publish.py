"""The results file, and the figures that are written from it."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks import publish, tables
from benchmarks.report import Record, read_records, write_records


def timed(**milliseconds):
    return {name.replace("_", "-"): {"median_seconds": time / 1e3, "error": 0} for name, time in milliseconds.items()}


RECORD = Record("speed", "Here", "vit", 2, None, "ViT", timed(tensorkiln=2, onnxruntime=5), "A CPU", {}, None)


def test_the_manual_agrees_with_the_results_file():
    for path, text in publish.files(read_records()).items():
        assert path.read_text(encoding="utf-8") == text, "run `python -m benchmarks.publish`"


def test_a_new_figure_replaces_that_of_its_workload_and_machine(tmp_path):
    (file := tmp_path / "results.jsonl").touch()
    elsewhere, newer = replace(RECORD, machine="There"), replace(RECORD, figures=timed(tensorkiln=1))
    write_records([RECORD, elsewhere], file)
    write_records([newer], file)
    assert read_records(file) == [newer, elsewhere]


def test_the_ratio_is_to_the_faster_peer_and_openvino_as_installed_stands_apart():
    (row,) = tables.speed(timed(tensorkiln=2, onnxruntime=5, openvino=3, openvino_as_installed=1))
    assert (row["Ratio"], row["Ratio to it"]) == ("1.50×", "0.50×")


def test_no_record_is_left_off_the_page():
    with pytest.raises(LookupError, match="no place for novel"):
        publish.page([replace(RECORD, benchmark="novel")])


def test_bars_are_as_long_as_their_ratios_and_a_loss_falls_short_of_the_line():
    chart = ElementTree.fromstring(publish.chart({"a <b": (3.0, 0.5)}))
    start, line = int(chart.find("{*}rect").get("x")), int(chart.find("{*}path").get("d").split()[0][1:])
    lengths = [int(bar.get("width")) / (line - start) for bar in chart.findall("{*}rect")]
    assert lengths == pytest.approx([3, 0.5], abs=0.01)
