"""Reports and capsules that a release saved open whole, and show the facts that they hold."""

import html
import json
import re
import shutil
from pathlib import Path

import pytest

# No public name loads a file and saves it again, so these are the only private imports in this folder.
from whynan.capsules import format as capsule_format
from whynan.results import report as report_format

SAVED = Path(__file__).with_name("saved")
RELEASE = SAVED / "0.1.0"
REPORTS = sorted(SAVED.glob("*/reports/*.json"))
REPLAY_STATUSES = {
    path.parent / name: status
    for path in sorted(SAVED.glob("*/replay_statuses.json"))
    for name, status in json.loads(path.read_text()).items()
}
CAPSULES = list(REPLAY_STATUSES)


def each(name, paths):
    return pytest.mark.parametrize(name, paths, ids=lambda path: path.relative_to(SAVED).as_posix())


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def losses(saved, kept, path=""):
    """Yield the path of each saved value that is missing or changed in `kept`, which may have more keys."""
    if isinstance(saved, dict) and isinstance(kept, dict):
        for key, value in saved.items():
            yield from losses(value, kept.get(key, ...), f"{path}.{key}")
    elif isinstance(saved, list) and isinstance(kept, list) and len(saved) == len(kept):
        for index, value in enumerate(saved):
            yield from losses(value, kept[index], f"{path}[{index}]")
    elif type(saved) is not type(kept) or saved != kept:
        yield path


def facts(finding):
    """Yield the saved texts and values that every display of this finding has to show."""
    yield from (finding["headline"], finding["cause"], finding["explanation"], *finding["notes"])
    yield finding["symptom"]["text"]
    if finding["rank"] is not None:
        yield f"rank {finding['rank']}"
    if origin := finding["origin"]:
        for place in filter(None, [origin, origin["library"]]):
            yield from (f"{Path(place['file']).name}:{place['line']}", place["source"])
    if elements := finding["elements"]:
        for operand in elements["operands"]:
            yield from (operand["name"], operand["value"])
        if elements["operands"]:
            yield elements["result"]
    if divergence := finding["divergence"]:
        yield from (*divergence["evidence"], *divergence["ruled_out"])
    yield from (related["text"] for related in finding["related"])
    yield from (hop["op"] for hop in finding["spread"])
    if fix := finding["fix"]:
        yield from (fix["text"], fix["trial"], fix["caveat"])
        yield from (line for edit in fix["edits"] for line in edit["text"].splitlines())
    if finding["capsule"]:
        yield Path(finding["capsule"]).name


def report_facts(report):
    yield from report["notes"]
    yield from (alert["text"] for alert in report["history"]["alerts"])
    for finding in report["findings"]:
        yield from facts(finding)


def unshown(expected, text):
    """Return the facts that are not in the text, however it is wrapped, indented or capitalised."""
    shown = bare(text)
    return [fact for fact in filter(None, expected) if bare(fact) not in shown]


def bare(text):
    return re.sub(r"[\s`]", "", text.lower())  # a page turns backticks into <code>


def text_of(page):
    markup = page.read_text(encoding="utf-8")
    return html.unescape(re.sub(r"<style.*?</style>|<[^>]*>", "", markup, flags=re.DOTALL))


def test_no_saved_file_has_gone_missing():
    assert len(list(RELEASE.glob("reports/*.json"))) == 11
    assert len(list(RELEASE.glob("capsules/*/*/repro.py"))) == 19
    assert sorted(SAVED.glob("*/capsules/*/*")) == sorted(CAPSULES)


@each("path", REPORTS)
def test_a_report_opens_whole(path, tmp_path):
    report_format.save(report_format.load(path), tmp_path / "again.json")
    assert list(losses(read(path), read(tmp_path / "again.json"))) == []


@each("path", REPORTS)
def test_show_prints_a_reports_facts(path, whynan):
    text = whynan("show", path).stdout
    assert text and unshown(report_facts(read(path)), text) == []


@each("path", REPORTS)
def test_the_page_holds_a_reports_facts(path, whynan, tmp_path):
    whynan("show", path, "--html", "page.html")
    text, report = text_of(tmp_path / "page.html"), read(path)
    assert text and unshown(report_facts(report), text) == []
    for finding in report["findings"]:
        alternatives = finding["fix"]["alternatives"] if finding["fix"] else []
        assert unshown([fix["text"] for fix in alternatives], text) == []
        assert unshown([layer["kind"] for layer in finding["layers"]], text) == []


def test_the_bad_value_of_a_gradient_is_shown_with_its_sign(whynan, tmp_path):
    report = read(RELEASE / "reports/backward.json")
    assert report["findings"][0]["elements"]["result"] == "gradient -inf"
    assert re.search(r"area = 0.* gradient -inf", whynan("show", RELEASE / "reports/backward.json").stdout)

    # With no operands, as when they were not kept, the value follows the count of elements.
    report["findings"][0]["elements"]["operands"] = []
    (tmp_path / "bare.json").write_text(json.dumps(report))
    assert re.search(r"1 of 3 float32.* -inf.*\[1\]", whynan("show", "bare.json").stdout)


def test_show_prints_the_elements_samples_and_spread(whynan):
    text = whynan("show", RELEASE / "reports/forward.json").stdout
    for pattern in (r"(?i)step 2", r"1 of 8 float32", r"\[1, 1\]", r"row 1\b", r"index\s+9\b", r"x3\b"):
        assert re.search(pattern, text), pattern


def test_compare_shows_where_two_saved_runs_part(whynan, tmp_path):
    pair = RELEASE / "reports/healthy.json", RELEASE / "reports/divergence.json"
    whynan("compare", *pair, "--html", "page.html")
    expected = ["healthy.json", "divergence.json", "step 0", "learning rate", "0.001", "0.1", "30 steps"]
    assert unshown(expected, whynan("compare", *pair).stdout) == []
    assert unshown(expected, text_of(tmp_path / "page.html")) == []


@each("capsule", CAPSULES)
def test_a_capsule_opens_whole(capsule):
    again = json.loads(capsule_format.manifest(capsule_format.read_capsule(capsule)))
    assert list(losses(read(capsule / "capsule.json"), again)) == []


@each("capsule", CAPSULES)
def test_replay_ends_as_it_did_in_the_release(capsule, whynan):
    result = whynan("replay", capsule, status=REPLAY_STATUSES[capsule])
    saved = read(capsule / "capsule.json")
    assert unshown([*facts(saved["finding"]), saved["why_no_slice"]], result.stderr) == []


@each("script", sorted(SAVED.glob("*/capsules/*/*/repro.py")))
def test_a_saved_script_reproduces_its_failure(script, python):
    counts = re.search(r"(\d+) NaN and (\d+) Inf", python(script).stdout)
    assert int(counts[1]) + int(counts[2]) > 0


def test_replay_takes_a_folder_of_capsules(whynan):
    text = whynan("replay", RELEASE / "capsules/many", status=3).stderr
    assert unshown([path.name for path in RELEASE.glob("capsules/many/*")], text) == []


def test_replay_exits_1_if_the_failure_does_not_recur(whynan, tmp_path):
    manifest = (
        shutil.copytree(RELEASE / "capsules/backward/001-singular-gradient", tmp_path / "copy")
        / "capsule.json"
    )
    manifest.write_text(manifest.read_text().replace("sqrt.default", "exp.default"))
    assert "NOT REPRODUCED" in whynan("replay", "copy", status=1).stderr
