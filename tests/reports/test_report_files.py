"""Whatever a file holds, the reader refuses it in one line or gives a report that can be shown."""

import copy
import dataclasses
import json
import math
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reports.report_samples import DIVERGED, REPORT, history

from whynan.reports.html import comparison_page, report_page
from whynan.reports.terminal import render
from whynan.results.codec import FormatError, encode
from whynan.results.finding import Finding, Phase, Role, SymptomKind
from whynan.results.history import Quantity, compare
from whynan.results.report import MAX_BYTES, SCHEMA, Report, load, save

SMALL = dataclasses.replace(REPORT, findings=(DIVERGED,), history=history(layers=1, points=3, onset=1))
DATA = {"schema": SCHEMA, **encode(SMALL)}
TEXT = json.dumps(DATA).encode()
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

AWKWARD = {
    int: [0, -1, -7, 2**63 - 1, -(2**63) + 1],
    float: [0.0, -1.0, 5e-324, 1.7976931348623157e308, "nan", "-inf", 10**307],
    str: ["", " ", "\n\n", "\0", "\ud800", "a.b/..//site-packages", "\x1b[2J\r\x85\u2028", "%d{0}"],
}
scalars = st.sampled_from([None, True, 10**400, math.nan, *(v for each in AWKWARD.values() for v in each)])
any_json = st.recursive(
    scalars | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=6,
)


def routes(data, route=()):
    """The keys that lead to each part of `data`."""
    parts = data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ()
    for key, part in parts:
        yield (*route, key)
        yield from routes(part, (*route, key))


def holder(data, route):
    for key in route[:-1]:
        data = data[key]
    return data


ROUTES = list(routes(DATA))
FIELDS = list({tuple(key for key in route if isinstance(key, str)): route for route in ROUTES}.values())
"""One route to each field of the model."""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("reports") / "report.json"


def refusal(path, content):
    """Why the reader refuses `content`. Where it does not, the report has to render, and this is None."""
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    try:
        report = load(path)
    except FormatError as error:
        assert str(path) in str(error)
        assert len(str(error)) < len(str(path)) + 300
        return str(error)
    for finding in report.findings:
        assert "\x1b" not in render(finding)
        render(finding).encode()
    assert len(report_page(report).encode()) < 1_000_000
    if report.history:
        assert comparison_page(compare(report.history, SMALL.history), [("a", report), ("b", SMALL)]).encode()
    return None


def test_a_report_comes_back_as_it_was_saved(path):
    save(REPORT, path)
    assert load(path) == REPORT


def test_the_file_is_strict_json(path):
    save(REPORT, path)
    data = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert data["history"]["series"][0]["values"][-1] == "inf"


@seeded
@given(st.integers(0, len(TEXT) - 1))
def test_a_truncated_file_is_refused(path, length):
    assert "cut short" in refusal(path, TEXT[:length])


@seeded
@given(st.binary(max_size=40) | any_json)
def test_a_foreign_file_is_refused(path, content):
    assert "not JSON" in (why := refusal(path, content)) or "not a whynan report" in why


@seeded
@given(st.integers(SCHEMA + 1), any_json)
def test_a_newer_file_is_refused_whatever_it_holds(path, schema, findings):
    assert "upgrade whynan" in refusal(path, {"schema": schema, "findings": findings})


@pytest.mark.parametrize(
    "content", [b"[" * 100_000, b'{"schema": ' + b"9" * 5000 + b"}"], ids=["deep", "long"]
)
def test_json_that_python_cannot_read_is_refused(path, content):
    assert "not JSON" in refusal(path, content)


def test_an_absurd_schema_number_is_not_recited(path):
    assert refusal(path, {"schema": 10**2000})


def test_a_file_at_the_size_limit_loads_and_one_byte_more_is_refused(path):
    assert refusal(path, TEXT.ljust(MAX_BYTES)) is None
    assert "limit of 32 MiB" in refusal(path, TEXT.ljust(MAX_BYTES + 1))


def test_fixes_nested_without_end_are_refused(path):
    fix = b'{"text": "", "alternatives": [' * 400 + b"]}" * 400
    assert refusal(path, b'{"schema": 1, "findings": [{"headline": "", "fix": ' + fix + b"}]}")


def test_a_shape_that_no_tensor_has_is_refused(path):
    data = copy.deepcopy(DATA)
    data["findings"][0]["elements"]["shape"] = [2**62] * 1000
    assert "findings[0].elements.shape" in refusal(path, data)


def test_a_refusal_names_the_field(path):
    data = copy.deepcopy(DATA)
    data["findings"][0]["related"][1]["line"] = "30"
    assert "findings[0].related[1].line should be int, not str" in refusal(path, data)


def test_a_refusal_does_not_recite_a_long_key(path):
    assert "versions" in refusal(path, {**DATA, "versions": {"k" * 10_000: 1}})


def test_unknown_keys_are_ignored_and_optional_ones_may_be_absent(path):
    path.write_text('{"schema": 1, "later": 2, "findings": [{"headline": "h", "later": [3]}]}')
    assert load(path) == Report(findings=(Finding(headline="h"),))


@settings(seeded, max_examples=400)
@given(st.sampled_from(FIELDS), any_json, st.booleans())
def test_a_file_with_one_part_replaced_or_removed(path, route, value, remove):
    data = copy.deepcopy(DATA)
    holder(data, route)[route[-1]] = value
    if remove:
        del holder(data, route)[route[-1]]
    refusal(path, data)


@settings(seeded, max_examples=300)
@given(st.randoms(use_true_random=True))
def test_a_well_typed_file_full_of_awkward_values_loads_and_renders(path, random):
    data, share = copy.deepcopy(DATA), random.random()
    for route in reversed(ROUTES):
        owner, key = holder(data, route), route[-1]
        if key in ("schema", "cause", "phase", "role", "quantity", "kind") or random.random() > share:
            continue
        if "values" in route[:-1]:
            owner[key] = random.choice(AWKWARD[float])
        elif type(owner[key]) in AWKWARD:
            owner[key] = random.choice(AWKWARD[type(owner[key])])
        elif isinstance(owner[key], list) and key not in ("steps", "values") and len(route) > 2:
            owner[key] *= random.choice([0, 2])
    assert refusal(path, data) is None


@seeded
@given(st.lists(st.tuples(st.integers(0, len(TEXT) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_file_with_damaged_bytes(path, damage):
    content = bytearray(TEXT)
    for position, byte in damage:
        content[position] = byte
    refusal(path, bytes(content))


def test_the_manual_names_every_key_and_every_listed_value():
    manual = (Path(__file__).parents[2] / "docs" / "reports.md").read_text(encoding="utf-8")
    keys = {route[-1] for route in ROUTES if isinstance(route[-1], str) and "versions" not in route[:-1]}
    values = {value for kind in (Phase, Quantity, Role, SymptomKind) for value in get_args(kind)}
    assert {word for word in keys | values if f"`{word}`" not in manual} == set()
