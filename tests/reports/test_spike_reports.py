import json
from dataclasses import replace

import pytest
from reports.report_samples import MARKUP, REPORT, history

from whynan.reports.html import MAX_BYTES, report_page
from whynan.reports.spikes import citation, describe
from whynan.reports.text import plain
from whynan.reports.whole import report_lines
from whynan.results.finding import Samples
from whynan.results.report import Report, load, save
from whynan.results.spike import OutsizeValue, Spike

BARE = Spike(step=20, quantity="gradient", value=900.0, usual=1.5)
SPIKE = Spike(
    step=60,
    quantity="loss",
    value=1.25e7,
    usual=0.2,
    layer="head",
    layer_gradient=7000.0,
    usual_layer_gradient=1.1,
    outsize=OutsizeValue(tensor="batch[1]", position=(5, 0), value=-9999.0, others=4.2),
    samples=Samples(1, (5,), ("1605",)),
    indices=("1604", "1605"),
    index_count=2,
    rank=1,
)
UNCHECKED = "Steps in other threads were not watched."
ALL_CLEAR = "found no NaN or Inf that matters"


def texts(report):
    return plain(report_lines(report)), report_page(report)


def test_a_spike_is_described():
    assert describe(replace(SPIKE, was_skipped=True)) == (
        "spike at step 60 on rank 1: the loss leapt to 1.25e7, from about 0.2. "
        "The gradient of head grew most, from 1.1 to 7,000. "
        "An outsize value, -9999, was at [5, 0] of batch[1], "
        "where the ordinary rows had magnitudes up to 4.2. "
        "That is row 5 of the batch (dataset index 1605). Its update was skipped."
    )


def test_a_large_batch_is_cut_short():
    spike = replace(BARE, indices=tuple(map(str, range(1024))), index_count=4096)
    assert describe(spike).endswith("30, 31 and 4,064 more.")


def test_a_later_failure_cites_the_latest_spike_that_reached_the_weights():
    skipped = replace(BARE, step=70, was_skipped=True)
    spikes = [BARE, SPIKE, skipped]
    assert citation(spikes, 19) is None
    assert "at step 20: the gradient's norm" in citation(spikes, 59)
    for part in ("at step 60", "1605", "-9999", "not tested", "one of 3 spikes", "first was at step 20"):
        assert part in citation(spikes, 80)
    assert citation([skipped], 70).endswith("Its update was skipped.")


def test_spikes_are_saved_and_an_older_report_has_none(tmp_path):
    path, report = tmp_path / "run.json", Report(findings=(), spikes=(BARE, SPIKE), unchecked=(UNCHECKED,))
    save(report, path)
    assert load(path) == report
    assert json.loads(path.read_text())["spikes"][1]["outsize"]["value"] == -9999
    path.write_text('{"schema": 1, "findings": []}')
    assert load(path).spikes == ()


@pytest.mark.parametrize("findings", [(), REPORT.findings])
@pytest.mark.parametrize("complete", [True, False])
def test_spikes_and_what_was_not_watched_are_shown(findings, complete):
    report = Report(findings=findings, spikes=(SPIKE,), unchecked=(UNCHECKED,), complete=complete)
    for text in texts(report):
        assert describe(SPIKE) in text and UNCHECKED in text


@pytest.mark.parametrize(
    ("fields", "headline"),
    [
        ({}, ALL_CLEAR),
        ({"spikes": (BARE,)}, "found 1 spike, but no NaN"),
        ({"unchecked": (UNCHECKED,)}, "did not watch all of this run"),
        ({"unchecked": (UNCHECKED,), "spikes": (BARE, SPIKE)}, "2 spikes"),
        ({"complete": False}, "report is incomplete"),
    ],
)
def test_only_a_whole_and_quiet_run_gets_an_all_clear(fields, headline):
    text, page = texts(Report(findings=(), **fields))
    assert headline in text.splitlines()[0] and headline in page.partition("<h1>")[2].partition("</h1>")[0]
    assert (ALL_CLEAR in text) == (ALL_CLEAR in page) == ("wn-chip wn-good" in page) == (not fields)


def test_a_spike_is_marked_in_the_charts_of_its_own_job():
    report = Report(findings=(), spikes=(SPIKE,), history=history())
    assert "wn-event wn-spike" in report_page(report)
    assert "wn-event wn-spike" not in report_page(replace(report, spikes=(replace(SPIKE, earlier_steps=9),)))


def test_users_text_stays_text_and_the_page_stays_small():
    spike = replace(SPIKE, layer=MARKUP * 50)
    text, page = texts(Report(findings=(), spikes=(spike,) * 300, unchecked=(MARKUP,), history=history()))
    assert "\x1b" not in text + page and "<img" not in page and "&lt;img" in page
    assert len(page.encode()) < MAX_BYTES
