import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import whynan
from whynan.cli import main
from whynan.reports.causes import CAUSES, documents, page

DOCS = Path(__file__).parents[2] / "docs" / "causes"
NON_FINITE = re.compile(r"\b(nan|inf)\b")
each_cause = pytest.mark.parametrize("cause", CAUSES)


@pytest.fixture
def run(tmp_path):
    def run(script):
        path = tmp_path / "example.py"
        path.write_text(script)
        runpy.run_path(str(path), run_name="__main__")

    yield run
    torch.use_deterministic_algorithms(False)  # one example switches it on


def test_the_docs_are_what_the_source_gives():
    on_disk = {path.name: path.read_text(encoding="utf-8") for path in DOCS.iterdir()}
    assert on_disk == documents(), "run: python -m whynan.reports.causes docs/causes"


@each_cause
def test_the_example_fails_in_plain_torch(cause, run, capsys):
    if cause == "inplace":
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            run(page(cause).example)
    else:
        run(page(cause).example)
        assert NON_FINITE.search(capsys.readouterr().out)


@each_cause
def test_the_fixed_example_is_finite_in_plain_torch(cause, run, capsys):
    run(page(cause).fixed_example)
    printed = capsys.readouterr().out
    assert printed.startswith("tensor(")
    assert not NON_FINITE.search(printed)


@each_cause
def test_trace_finds_the_cause_on_the_marked_line(cause, run):
    with pytest.raises(whynan.NonFiniteError) as caught, whynan.trace():
        run(page(cause).example)
    (finding,) = caught.value.findings
    assert finding.cause == cause
    assert "  # <- " in finding.origin.source


@each_cause
def test_trace_finds_nothing_in_the_fixed_example(cause, run):
    with whynan.trace() as tracing:
        run(page(cause).fixed_example)
    assert tracing.findings == []


def rows_of(cause):
    """The dtype and the numbers of each row of a page's table of limits."""
    rows = re.findall(r"^    (b?float\d+) +(.*)$", page(cause).mathematics, re.MULTILINE)
    assert rows
    return [(getattr(torch, name), map(float, re.findall(r"-?\d[\d.e]*", rest))) for name, rest in rows]


def test_the_stated_underflow_and_saturation_limits_are_torchs():
    for dtype, (vanishes, saturates) in rows_of("divide-by-zero"):
        around = torch.tensor([1.0, 0.97], dtype=torch.float64)
        assert ((around * vanishes).to(dtype).exp() == 0).tolist() == [True, False]
        assert ((around * saturates).to(dtype).sigmoid() == 1).tolist() == [True, False]


def test_the_stated_overflow_limits_are_torchs():
    for dtype, (largest, exponent, root) in rows_of("overflow"):
        actual = torch.finfo(dtype).max
        assert min(largest, sys.float_info.max) == pytest.approx(actual, rel=0.01)
        assert exponent == pytest.approx(math.log(actual), abs=0.05)
        assert root == pytest.approx(math.sqrt(actual), rel=0.04)


@pytest.mark.parametrize("spelling", ["masked-branch", "[masked-branch]", "Masked_Branch"])
def test_explain_prints_the_docs_page(spelling, capsys):
    assert main(["explain", spelling]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("# masked-branch")
    assert (DOCS / "masked-branch.md").read_text().endswith(printed)


def test_explain_draws_the_page_on_a_terminal(capsys, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["explain", "overflow"]) == 0
    printed = capsys.readouterr().out
    assert "65504" in printed
    assert "```" not in printed


def test_explain_alone_lists_the_causes(capsys):
    assert main(["explain"]) == 0
    assert [row.split()[0] for row in capsys.readouterr().out.splitlines()] == list(CAUSES)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("overflw", "did you mean overflow?"),
        ("zero", "divide-by-zero?"),
        ("../x", "the causes are bad-input"),
    ],
)
def test_an_unknown_cause_gets_one_line_with_a_hint(name, hint, capsys):
    assert main(["explain", name]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert hint in line


def test_explain_does_not_import_torch():
    script = (
        "import sys, whynan.cli; whynan.cli.main(['explain', 'domain']); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_the_manual_quotes_a_real_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(re.sub("  # <- .*", "", page("divide-by-zero").example))
    with pytest.raises(whynan.NonFiniteError) as caught, whynan.trace():
        runpy.run_path(str(tmp_path / "train.py"), run_name="__main__")
    assert str(caught.value.finding) in (DOCS.parent / "reports.md").read_text(encoding="utf-8")
