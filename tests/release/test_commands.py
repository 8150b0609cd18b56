"""Every subcommand, flag and exit status of whynan 0.1.0.

test_saved.py has the rest of `show`, `compare` and `replay`, on files that the release saved.
"""

import json
import re
from pathlib import Path

import pytest

RELEASE = Path(__file__).with_name("saved") / "0.1.0"
CAUSES = [
    "bad-input",
    "uninitialized",
    "domain",
    "divide-by-zero",
    "overflow",
    "singular-gradient",
    "masked-branch",
    "empty-reduction",
    "infinite-constant",
    "infeasible",
    "divergence",
    "inplace",
]

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def run(whynan, project):
    """Call `whynan run --json`, and return the report."""

    def run(*arguments, status):
        whynan("run", "--json", "report.json", *arguments, status=status)
        return json.loads((project / "report.json").read_text())

    return run


@pytest.fixture
def saved_report(project):
    """Copy a report of the release into the project, as if it had been saved there."""

    def saved_report(name):
        text = (RELEASE / "reports" / f"{name}.json").read_text()
        (project / f"{name}.json").write_text(text.replace("/srv/project", str(project.resolve())))
        return f"{name}.json"

    return saved_report


def keys(data, path=""):
    """Return the path of every key in JSON data, such as ".findings.origin.line"."""
    if isinstance(data, list):
        return {key for item in data for key in keys(item, path)}
    if isinstance(data, dict):
        return {
            key for name, item in data.items() for key in {f"{path}.{name}"} | keys(item, f"{path}.{name}")
        }
    return set()


def test_the_console_script_and_its_version(python, project):
    (project / "console.py").write_text("import sys\nfrom whynan.cli import main\nsys.exit(main())")
    assert re.fullmatch(r"whynan \d+\.\d+\S*\n", python("console.py", "--version").stdout)
    python("console.py", "run", "backward.py", status=3)


@pytest.mark.parametrize(
    "words",
    [
        "",
        "unknown",
        "run",
        "run absent.py",
        "run --on-failure skip backward.py",
        "run --watch --on-failure warn backward.py",
        "run --json absent/report.json backward.py",
        "run --evidence-budget -1 backward.py",
        "fix",
        "fix absent.py",
        "fix --steps 0 backward.py",
        "fix --report backward.py backward.py",
        "replay site-packages",
        "show backward.py",
        "compare absent.json absent.json",
        "explain nothing-like-it",
    ],
)
def test_a_usage_error_exits_2(words, whynan):
    result = whynan(*words.split(), status=2)
    assert result.stderr and not result.stdout


def test_run_passes_on_arguments_output_and_status(whynan, project):
    (project / "echo.py").write_text("import sys, torch\nprint(*sys.argv[1:])\nsys.exit(7)")
    assert whynan("run", "echo.py", "--json", "x", status=7).stdout == "--json x\n"


@pytest.mark.parametrize(
    ("name", "arguments", "status"),
    [
        ("forward", ["--capsule", "capsules", "forward.py"], 3),
        ("divergence", ["regression.py", "0.1"], 3),
        ("healthy", ["regression.py", "0.001"], 0),
        ("inner_loop", ["inner_loop.py"], 0),
    ],
)
def test_run_writes_every_key_that_the_release_wrote(name, arguments, status, run):
    saved, report = (
        json.loads((RELEASE / "reports" / f"{name}.json").read_text()),
        run(*arguments, status=status),
    )
    assert keys(saved) - keys(report) == set()
    assert (report["schema"], report["command"]) == (1, saved["command"])
    assert [each["cause"] for each in report["findings"]] == [each["cause"] for each in saved["findings"]]


def test_run_writes_a_page_and_a_capsule_that_replays(run, whynan, project):
    report = run(
        "--html", "page.html", "--capsule", "capsules", "--evidence-budget", 8, "backward.py", status=3
    )
    assert "singular-gradient" in (project / "page.html").read_text(encoding="utf-8")
    capsule = project / "capsules" / "001-singular-gradient"
    assert capsule.samefile(report["findings"][0]["capsule"])
    assert {path.name for path in capsule.iterdir()} >= {"capsule.json", "tensors.safetensors", "repro.py"}
    assert json.loads((capsule / "capsule.json").read_text())["whynan_capsule"] == 1
    whynan("replay", capsule, status=3)


def test_run_takes_a_module_and_user_code(run):
    origin = run("-m", "library", status=3)["findings"][0]["origin"]
    assert (Path(origin["file"]).name, Path(origin["library"]["file"]).name) == ("library.py", "scoring.py")
    report = run("--user-code", "scoring", "--user-code", "other", "library.py", status=3)
    assert Path(report["findings"][0]["origin"]["file"]).name == "scoring.py"


@pytest.mark.parametrize(
    ("flags", "status", "goes_on"),
    [
        ("--on-failure raise", 3, False),
        ("--on-failure warn", 3, True),
        ("--watch", 3, False),
        ("--watch --on-failure raise", 3, False),
        ("--watch --on-failure skip", 0, True),  # a skipped step is not replayed, so there is no finding
    ],
)
def test_run_stops_or_goes_on(flags, status, goes_on, whynan, project):
    with (project / "forward.py").open("a") as script:
        script.write("print('finished')\n")
    result = whynan("run", *flags.split(), "forward.py", status=status)
    assert result.stdout == ("finished\n" if goes_on else "")
    assert ("[divide-by-zero]" in result.stderr) == (status == 3)


@pytest.mark.parametrize("flags", [[], ["--watch"]])
def test_run_opens_pdb(flags, whynan):
    commands = "p 1000 + len(batch)\ncontinue\n"
    result = whynan("run", *flags, "--on-failure", "pdb", "forward.py", status=3, stdin=commands)
    assert "1004" in result.stdout + result.stderr


def test_fix_applies_a_cure_from_a_report_of_the_release(whynan, saved_report, project):
    result = whynan("fix", "--apply", "--steps", 5, "--report", saved_report("forward"), "forward.py")
    assert re.search(r"^\+.*log_softmax", result.stdout, re.MULTILINE)
    assert "log_softmax" in (project / "forward.py").read_text()


def test_fix_exits_0_for_a_module_that_does_not_fail(whynan, project):
    (project / "seeded.py").write_text(
        "import sys, torch\nsys.exit(torch.initial_seed() != int(sys.argv[1]))"
    )
    assert whynan("fix", "--seed", 5, "-m", "seeded", 5).stdout == ""


def test_fix_exits_1_for_an_error_with_no_nan_behind_it(whynan, project):
    (project / "broken.py").write_text("raise KeyError")
    assert whynan("fix", "broken.py", status=1).stdout == ""


def test_fix_exits_1_and_writes_nothing_if_the_failure_does_not_recur(whynan, saved_report, project):
    script = project / "backward.py"
    script.write_text(healthy := script.read_text().replace("0.0", "1.0"))
    whynan("fix", "--apply", "--report", saved_report("backward"), "backward.py", status=1)
    assert script.read_text() == healthy


def test_fix_exits_3_if_a_fault_remains(whynan, saved_report):
    assert (
        "[divide-by-zero]"
        in whynan("fix", "--report", saved_report("library"), "library.py", status=3).stderr
    )


def test_show_and_compare_name_their_pages(whynan, saved_report, project):
    a, b = saved_report("healthy"), saved_report("divergence")
    whynan("show", a, "--html")
    whynan("show", "--html", b)
    whynan("show", a, "--html", "shown.html")
    whynan("compare", a, b, "--html")
    whynan("compare", a, b, "--html", "compared.html")
    pages = {path.stem for path in project.glob("*.html")}
    assert pages == {"healthy", "divergence", "shown", "healthy-vs-divergence", "compared"}


def test_explain_lists_the_causes(whynan):
    assert set(whynan("explain").stdout.split()) >= set(CAUSES)


@pytest.mark.parametrize("cause", CAUSES)
def test_explain_has_a_page_for_each_cause(cause, whynan):
    assert cause in whynan("explain", cause).stdout
