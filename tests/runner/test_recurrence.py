"""What starts a rerun, and what counts as the same failure in one."""

from dataclasses import replace

import pytest

from whynan.rerunning.plan import Sighting
from whynan.rerunning.recurrence import Original, explains, needing_a_rerun, steps_to_trace_from
from whynan.results.finding import Divergence, Finding, OriginPlace, Place, Related, Symptom
from whynan.results.report import Report


def finding(kind, line=9, origin=None):
    place = origin and OriginPlace(file="train.py", line=origin, op="log")
    return Finding(
        headline="", step=50, origin=place, symptom=Symptom(kind, "", Place(file="train.py", line=line))
    )


def test_only_a_finding_that_blames_no_line_starts_one():
    explained, unexplained = finding("loss", origin=3), finding("escape")
    diverged = replace(finding("loss"), divergence=Divergence(onset=1, layer=None, rate=2.0))
    assert needing_a_rerun([explained, unexplained], has_stopped=False) is unexplained
    assert needing_a_rerun([explained, unexplained], has_stopped=True) is None
    for findings in [], [explained], [diverged], [unexplained, diverged], [replace(unexplained, step=None)]:
        assert needing_a_rerun(findings, has_stopped=False) is None


@pytest.mark.parametrize(
    ("step", "starts"), [(0, [0]), (1, [1, 0]), (10, [10, 9, 0]), (250, [250, 249, 240, 150, 0])]
)
def test_it_goes_back_in_few_tries(step, starts):
    assert list(steps_to_trace_from(step)) == starts


@pytest.mark.parametrize(
    ("first", "again", "line", "step", "on_same_course", "on_another"),
    [
        ("loss", "loss", 9, 50, True, True),
        ("loss", "loss", 9, 49, False, False),
        ("loss", "loss", 9, 51, False, False),
        ("loss", "escape", 9, 50, False, False),
        ("escape", "loss", 9, 50, False, False),
        ("escape", "test", 8, 50, True, False),
        ("loss", "parameter", 8, 30, True, False),
        ("loss", "buffer", 8, 30, False, False),
        ("escape", "buffer", 8, 30, True, False),
    ],
)
def test_another_failure_is_not_taken_for_the_first(first, again, line, step, on_same_course, on_another):
    failure = finding(first)
    original, sightings = (
        Original(failure, Report(findings=(failure,))),
        [Sighting(step, (finding(again, line, 3),))],
    )
    assert bool(original.among(sightings, is_same_course=True)) == on_same_course
    assert bool(original.among(sightings, is_same_course=False)) == on_another


def test_an_infinity_that_no_line_was_seen_to_write_may_be_older_than_the_trace():
    masked = replace(finding("loss", origin=3), cause="infinite-constant")
    written = replace(masked, related=(Related(file="train.py", line=2, role="wrote-the-mask"),))
    assert not explains(Sighting(50, (masked,)), traced_from=50)
    assert explains(Sighting(50, (masked,)), traced_from=0) and explains(
        Sighting(50, (written,)), traced_from=50
    )


def test_nor_is_one_of_two_that_could_be_meant():
    failure = finding("escape")
    sightings = [Sighting(50, (finding("test", line, origin=line),)) for line in (3, 4)]
    assert Original(failure, Report(findings=(failure,))).among(sightings, is_same_course=True) is None
