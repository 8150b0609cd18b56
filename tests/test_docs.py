"""The manual's Python runs and its links resolve. tests/causes runs the examples of docs/causes."""

import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = {"IPython", "accelerate", "lightning", "tensorboard", "timm", "tqdm", "transformers"}
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def python_blocks():
    for page in MANUAL:
        text = page.read_text(encoding="utf-8")
        for block in FENCE.finditer(text):
            if block[2] == "python":
                line = text.count("\n", 0, block.start()) + 1
                yield pytest.param(textwrap.dedent(block[3]), id=f"{page.name}:{line}")


@pytest.fixture(scope="module")
def run_script(tmp_path_factory):
    if not hasattr(os, "fork"):
        pytest.skip("the blocks run in forked processes")
    command = [sys.executable, str(Path(__file__).with_name("docs_runner.py"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as runner:

        def run_script(code):
            folder = tmp_path_factory.mktemp("block")
            script = folder / "empty" / "example.py"
            script.parent.mkdir()
            script.write_text(code, encoding="utf-8")
            print(script, file=runner.stdin, flush=True)
            return int(runner.stdout.readline()), (folder / "output").read_text(errors="replace")

        yield run_script


@pytest.mark.parametrize("code", list(python_blocks()))
def test_a_python_block_runs(code, run_script):
    status, output = run_script(code)
    missing = re.search(r"ModuleNotFoundError: No module named '(\w+)'", output)
    if status and missing and missing[1] in OPTIONAL:
        pytest.skip(f"{missing[1]} is not installed")
    assert status == 0, output


@pytest.mark.parametrize("code", ["raise ValueError", "raise SystemExit(3)", "import os; os._exit(9)"])
def test_a_broken_block_would_be_noticed(code, run_script):
    assert run_script(code)[0] != 0


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        scheme, _, path, _, anchor = urlsplit(link)
        target = page.parent / unquote(path) if path else page
        if not scheme and not (target.exists() and (not anchor or anchor in anchors(target))):
            broken.append(link)
    assert not broken


def shown_in(page, output):
    """Return whether a page shows some output, whose numbers may differ with the machine."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.sub(r"\d+", "0", output.strip()) in re.sub(r"\d+", "0", text)


def test_the_tutorial_shows_the_report_of_its_example():
    command = [sys.executable, "-m", "whynan", "run", "examples/travel_times.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
    assert "[divide-by-zero]" in report and shown_in("tutorial.md", report)


def test_the_page_on_probing_shows_what_its_example_raises(monkeypatch):
    monkeypatch.chdir(ROOT)
    example = runpy.run_path(str(ROOT / "examples" / "test_distances.py"))
    with pytest.raises(RuntimeError, match="are equal") as caught:
        example["test_mean_distance_is_finite"]()
    assert shown_in("probe.md", str(caught.value))
