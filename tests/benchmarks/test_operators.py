import sys

from benchmarks.operators import __main__ as benchmark


def test_each_form_has_a_name_of_its_own():
    assert len({form.name for form in benchmark.FORMS}) == len(benchmark.FORMS) >= 200


def test_a_wrong_output_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["operators", "Relu f32[1?,16?]", "--threads", "1", "--seconds", "0.001"])
    assert benchmark.main() == 0
    monkeypatch.setattr(benchmark, "worst_error", lambda *outputs: 0.5)
    assert benchmark.main() == 1
    assert "Relu f32[1?,16?] differs from ONNX Runtime by 0.5" in capsys.readouterr().out
