"""What the page holds. test_html_in_a_browser.py has how it looks."""

import dataclasses
import html
import math
import re

import pytest
from reports.report_samples import FINDING, REPORT, history, with_texts

from whynan.reports.html import report_page
from whynan.results.finding import Edit, Elements, Finding, Fix, Hop, Layer, OriginPlace, Place, Symptom
from whynan.results.history import History, Series
from whynan.results.report import Report


def page_of(**changes):
    return report_page(Report(findings=(dataclasses.replace(FINDING, **changes),)))


def chart_page(values, steps=None):
    series = Series(quantity="loss", steps=tuple(steps or range(len(values))), values=tuple(values))
    return report_page(Report(findings=(), history=History(series=(series,))))


def strokes(page):
    """The points of each unbroken stroke of the first curve."""
    outline = re.search(r'class="wn-curve wn-whole" d="([^"]*)"><title>', page)[1]
    numbers = [list(map(int, stroke.removesuffix("h0").split())) for stroke in outline.split("M")[1:]]
    return [list(zip(each[::2], each[1::2], strict=True)) for each in numbers]


def marks(page):
    return [html.unescape(text) for text in re.findall("<mark>(.*?)</mark>", page)]


def test_the_headline_and_the_diff_come_first():
    assert re.findall(r"<h[12]>([^<(]*)", report_page(REPORT))[:7] == [
        "training diverged from step 80",
        "Fix",
        "Where and why",
        "Path to the symptom",
        "Bad elements",
        "Modules",
        "Notes",
    ]


def test_the_diff_marks_only_what_changes():
    assert marks(page_of())[:2] == ["torch.log(weights", "scores.log_softmax(-1"]


def test_a_span_over_lines_with_tabs_and_wide_characters_is_marked():
    origin = OriginPlace(
        file="a.py", line=9, column=6, end_column=4, op="log", source="\t\t角 = f(a,\n\t\tb) + 1"
    )
    page = report_page(Report(findings=(Finding(headline="h", origin=origin),)))
    assert marks(page) == ["f(a,", "b)"]


def test_the_path_runs_from_the_farthest_precursor_to_the_symptom():
    path = re.search(r'<ol class="wn-path">.*?</ol>', page_of(), re.DOTALL)[0]
    assert re.findall(r'"wn-where"[^>]*>[^<]*?(\d+)<', path) == [
        "29",
        "30",
        str(FINDING.origin.library.line),
        "44",
        "57",
        "58",
    ]


def test_a_value_is_hidden_between_its_forward_and_its_backward_hops():
    hidden = dataclasses.replace(FINDING.related[0], role="hid-it")
    spread = FINDING.spread[0], dataclasses.replace(FINDING.spread[1], phase="backward")
    labels = re.findall('"wn-stop"><b>(.*?)</b>', page_of(related=(hidden,), spread=spread))
    assert labels == ["Origin", "add, 1,200 times", "Hidden by", "backward through std", "Symptom"]


def test_advice_without_a_diff_follows_the_source():
    assert re.findall("<h2>(.*?)<", page_of(fix=Fix("Guard this op.")))[:2] == ["Where and why", "Fix"]


def test_the_map_fills_the_bad_cells():
    assert '<path d="M5 2h2v1H5zM11 6h1v1H11z"/>' in page_of()


def test_one_bad_cell_survives_the_shrinking_of_a_large_map():
    grid = ("." * 960,) * 959 + ("." * 959 + "#",)
    elements = Elements(count=1, shape=(960, 960), dtype="float32", index=(959, 959), result="inf", grid=grid)
    assert '<path d="M95 95h1v1H95z"/>' in page_of(elements=elements)


def test_a_large_tree_keeps_the_origin_and_the_modules_above_it():
    layers = (
        Layer("", "Net"),
        Layer("blocks", "List"),
        *(Layer(f"blocks.{n}", "Block") for n in range(5000)),
    )
    page = page_of(layers=layers, origin=dataclasses.replace(FINDING.origin, module="blocks.4000"))
    rows = re.findall(r'<li class="(\S*)" style="--depth:(\d)".*\n(?:<code>(.*?)</code>)?', page)
    assert rows[:3] == [("wn-above", "0", ""), ("wn-above", "1", "blocks"), ("wn-more", "2", "...")]
    assert ("wn-origin", "2", "4000") in rows
    assert len(rows) < 40


def test_a_finding_with_no_origin_blames_no_line():
    page = report_page(Report(findings=(Finding(headline="the replay did not fail"),)))
    assert "cause unknown" in page
    assert "<h2>" not in page


def test_the_scale_is_logarithmic():
    assert strokes(chart_page([1.0, 100.0, 10_000.0])) == [[(0, 1000), (500, 500), (1000, 0)]]


def test_a_curve_breaks_at_zero_and_marks_its_first_nan():
    page = chart_page([1.0, 0.0, 10.0, math.nan, 10.0])
    assert strokes(page) == [[(0, 1000)], [(500, 0)], [(1000, 0)]]
    assert 'class="wn-broken" x="75.0%"' in page


def test_negative_values_are_drawn_by_magnitude_and_the_chart_says_so():
    page = chart_page([1.0, -10.0])
    assert strokes(page) == [[(0, 1000), (1000, 0)]]
    assert "some values are negative" in page


def test_a_series_of_zeros_gets_words_for_a_chart():
    assert "a log scale cannot show" in chart_page([0.0, 0.0])


def test_thinning_keeps_a_spike():
    values = [1.0] * 100_000
    values[43_217] = 1000.0
    (stroke,) = strokes(chart_page(values))
    assert (432, 0) in stroke
    assert len(stroke) < 50_000


def test_the_onset_and_the_failure_are_marked_at_their_steps():
    page = report_page(REPORT)
    assert 'wn-onset" x1="66.7%"' in page
    assert 'wn-failure" x1="100.0%"' in page


def test_the_largest_history_that_a_recorder_keeps_fits_with_every_layer():
    page = report_page(dataclasses.replace(REPORT, history=history(layers=64, points=256, optimizers=4)))
    assert len(page.encode()) < 1_000_000
    assert page.count("<title>blocks.63</title>") == 16
    assert "were cut" not in page


@pytest.mark.parametrize("character", ['"', "\U0001f525"])
def test_a_page_stays_under_a_megabyte_when_everything_is_long(character):
    def swollen(value):
        if isinstance(value, tuple) and value and not isinstance(value[0], int):
            return tuple(map(swollen, value)) * 9
        if dataclasses.is_dataclass(value):
            return dataclasses.replace(value, **{name: swollen(part) for name, part in vars(value).items()})
        return value

    def lengthen(text):
        return f"{text}{character * 500}\n" * 5

    findings = (swollen(with_texts(REPORT.findings[0], lengthen)),) * 3
    run = with_texts(history(layers=70, points=3, optimizers=5), lengthen)
    page = report_page(Report(findings=findings, history=run, notes=(lengthen(""),) * 1000))
    assert len(page.encode()) < 1_000_000
    assert "were cut" in page
    assert "training diverged from step 80" in page


def test_a_diff_shows_unchanged_lines_once_and_marks_whole_numbers():
    edit = Edit(file="a.py", line=1, end_line=3, before="SGD(\n  lr=0.1,\n)", text="SGD(\n  lr=0.01,\n)")
    page = page_of(fix=Fix("Lower it.", (edit,)))
    assert re.findall('"wn-gutter">(.*?)<', page)[:4] == [" ", "-", "+", " "]
    assert marks(page)[:2] == ["0.1", "0.01"]


def test_the_path_shows_the_librarys_line_and_repeats_no_source():
    call = Place(file="train.py", line=9, source="trainer.train()")
    origin = OriginPlace(**call.span(), op="log", library=Place(file="lib.py", line=4, source="x.log()"))
    hop = Hop(**call.span(), op="add", phase="forward", value="NaN")
    page = page_of(origin=origin, related=(), spread=(hop, hop), symptom=Symptom("loss", "it is NaN", call))
    path = re.search(r'<ol class="wn-path">.*?</ol>', page, re.DOTALL)[0]
    assert re.findall("<code>(.*?)</code>", path) == ["x.log()", "trainer.train()"]


def test_the_page_gives_the_command_that_replays_a_capsule():
    assert "whynan replay 'my capsules/001'" in html.unescape(page_of(capsule="my capsules/001"))


def test_a_command_is_set_as_code_and_other_text_stays_text():
    page = page_of(fix=Fix("See `<b>`.", trial="`whynan fix` makes one."), notes=("Use `whynan run`.",))
    assert "<code>whynan fix</code> makes" in page and "<code>whynan run</code>" in page
    assert "See `&lt;b&gt;`." in page
