import re
import subprocess
import sys

import pytest
from reports.report_samples import FINDING, MARKUP, REPORT, history, with_texts

from whynan.cli import main
from whynan.reports.html import report_page
from whynan.results.report import Report, save


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(REPORT, tmp_path / "run.json")
    return tmp_path


def test_it_prints_every_finding_warning_and_note(capsys):
    assert main(["show", "run.json"]) == 0
    printed = capsys.readouterr().out
    for part in (*REPORT.findings, *REPORT.notes, REPORT.history.alerts[0].text):
        assert str(part) in printed


def test_a_healthy_report_is_one_line(folder, capsys):
    save(Report(findings=()), folder / "run.json")
    assert main(["show", "run.json"]) == 0
    assert capsys.readouterr().out == "whynan: found no NaN or Inf that matters\n"


@pytest.mark.parametrize("terminal", [False, True])
def test_a_terminal_obeys_nothing_in_a_report(terminal, folder, capsys, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    save(
        with_texts(Report(findings=(FINDING,), notes=("",)), lambda text: text + MARKUP), folder / "run.json"
    )
    assert main(["show", "run.json"]) == 0
    printed = capsys.readouterr().out
    assert "[red]x[/red]" in printed
    assert "\x1b[2J" not in printed
    assert "\u202e" not in printed


@pytest.mark.parametrize(("given", "written"), [([], "run.html"), (["my page.html"], "my page.html")])
def test_html_goes_beside_the_report_or_where_it_is_told(given, written, folder, capsys):
    assert main(["show", "run.json", "--html", *given]) == 0
    assert (folder / written).read_text(encoding="utf-8") == report_page(REPORT)
    assert capsys.readouterr() == ("", f"whynan: wrote {written}\n")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["absent.json"], "no such file"),
        (["."], "directory"),
        (["run.json", "--html", "absent/run.html"], "there is no folder absent"),
        (["run.json", "--html", "."], "it is a folder"),
        (["run.json", "--html", "./run.json"], "it is the report being read"),
    ],
)
def test_a_bad_path_gets_one_line_and_the_report_is_kept(arguments, reason, folder, capsys):
    before = (folder / "run.json").read_bytes()
    assert main(["show", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line
    assert (folder / "run.json").read_bytes() == before


def test_compare_draws_both_runs_and_marks_where_they_part(folder):
    save(Report(findings=(), history=history(onset=999)), folder / "healthy.json")
    assert main(["compare", "healthy.json", "run.json", "--html"]) == 0
    page = (folder / "healthy-vs-run.html").read_text(encoding="utf-8")
    step = int(re.search(r"<h1>the runs part ways at step (\d+)", page)[1])
    assert 80 < step < 85
    assert f'wn-parting" x1="{step / 1.2:.1f}%"' in page
    assert "B fails at step 120" in page
    assert page.count("wn-l3 wn-run0") == page.count("wn-l3 wn-run1") == 4
    assert main(["compare", "healthy.json", "run.json", "--html", "run.json"]) == 2


def test_it_does_not_import_torch():
    script = "import sys, whynan.cli; sys.exit(whynan.cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", script, "show", "run.json", "--html"], check=True, capture_output=True
    )


@pytest.mark.parametrize(
    ("words", "page"),
    [
        ("show --html run.json", "run.html"),
        ("show --html page.html run.json", "page.html"),
        ("compare --html run.json other.json", "run-vs-other.html"),
        ("compare run.json --html other.json", "run-vs-other.html"),
    ],
)
def test_html_may_come_before_the_reports(words, page, folder):
    save(REPORT, folder / "other.json")
    assert main(words.split()) == 0
    assert [path.name for path in folder.glob("*.html")] == [page]


def test_a_warning_comes_before_the_failure_that_it_forecast(capsys):
    main(["show", "run.json"])
    printed = capsys.readouterr().out
    assert printed.index(REPORT.history.alerts[0].text) < printed.index(REPORT.findings[0].headline)
