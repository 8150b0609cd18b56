"""Programs that were written against the Python interface of whynan 0.1.0 still work."""

import importlib.util
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

PROGRAMS = Path(__file__).with_name("programs")
LIBRARY = PROGRAMS / "library.py"
PLUGIN = "whynan.integrations.pytest_plugin"
SUITE = """
import pytest
import scoring
import torch


def test_plain():
    assert scoring.surprise(torch.zeros(1)).item() < 5


@pytest.mark.whynan
def test_marked():
    assert torch.ones(0).mean().item() == 1


def test_passing():
    torch.zeros(1).log().item()
"""

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize("part", re.findall(r"^def (use_\w+)", LIBRARY.read_text(), re.MULTILINE))
def test_the_library(part, python):
    python(LIBRARY, part, status=0)


@pytest.mark.parametrize("name", ["trace", "guard", "watch"])
def test_pdb_opens_in_the_failing_step(name, python):
    result = python(LIBRARY, f"debug_{name}", stdin="p 1000 + len(batch)\ncontinue\n")
    assert "1002" in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("part", "needs"),
    [
        ("use_transformers", ["transformers", "accelerate", "tensorboard"]),
        ("use_lightning", ["lightning"]),
        ("use_notebook", ["IPython"]),
    ],
    ids=["transformers", "lightning", "notebook"],
)
def test_an_integration(part, needs, python):
    if not all(map(importlib.util.find_spec, needs)):
        pytest.skip(f"needs {', '.join(needs)}")
    result = python(PROGRAMS / "integrations.py", part, stdin="p 111111 * 7\ncontinue\n")
    assert "777777" in result.stdout + result.stderr  # its last option is on_failure="pdb"


def test_importing_whynan_and_its_plugin_imports_no_torch():
    source = f"import sys, whynan, {PLUGIN}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0


def test_the_entry_points_and_extras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["whynan"] == "whynan.cli:main"
    assert project["entry-points"]["pytest11"]["whynan"] == PLUGIN
    extras = {"transformers", "accelerate", "lightning", "notebook", "tensorboard"}
    assert project["optional-dependencies"].keys() >= extras


@pytest.fixture
def failures(python, project):
    """Run pytest on SUITE, and return the text of each failure in the JUnit XML."""

    def failures(*flags):
        (project / "test_model.py").write_text(SUITE)
        python("-m", "pytest", "--strict-markers", "--junitxml=out.xml", *flags, "test_model.py", status=1)
        cases = ElementTree.parse(project / "out.xml").iterfind(".//testcase[failure]")
        return {case.get("name"): case.findtext("failure") for case in cases}

    return failures


def test_the_marker_traces_one_test(failures):
    texts = failures("-p", PLUGIN)
    assert "[empty-reduction]" in texts["test_marked"] and "[divide-by-zero]" not in texts["test_plain"]


@pytest.mark.parametrize("flags", [[], ["--whynan-user-code", "scoring", "--whynan-user-code", "other"]])
def test_the_flag_traces_every_test_and_changes_no_outcome(flags, failures):
    texts = failures("-p", "whynan", "--whynan", *flags)
    assert texts.keys() == {"test_plain", "test_marked"}
    finding = texts["test_plain"].partition("[divide-by-zero]")[2]
    assert re.search(r"(\w+\.py):\d+", finding)[1] == ("scoring.py" if flags else "test_model.py")
