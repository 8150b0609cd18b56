"""The source keeps to docs/architecture.md, and the README shows a real report."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src"
MANUAL = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
PACKAGES = re.findall(
    r"^\| `(\w+)` \|", MANUAL.partition("## Packages")[2].partition("\n## ")[0], re.MULTILINE
)
TREES = {
    ".".join(file.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        file.read_bytes()
    )
    for file in sorted(SOURCE.rglob("*.py"))
}


def imports(tree, modules=TREES):
    """The modules that a tree imports anywhere: at the top, inside a function, or under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this check"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names if node.module in modules)


def check_for_cycles(trees):
    graphlib.TopologicalSorter({name: set(imports(tree, trees)) for name, tree in trees.items()}).prepare()


def package_of(module):
    return module.partition(".")[2].partition(".")[0]


def test_there_is_no_import_cycle():
    check_for_cycles(TREES)


@pytest.mark.parametrize("back", ["def f():\n import a", "if TYPE_CHECKING:\n from a import A"])
def test_a_hidden_cycle_would_be_found(back):
    with pytest.raises(graphlib.CycleError):
        check_for_cycles({"a": ast.parse("import b"), "b": ast.parse(back)})


def test_every_package_is_in_the_table():
    assert {package_of(module) for module in TREES} - {"", "__main__"} == set(PACKAGES)


def packages_used_by(package):
    modules = [module for module in TREES if package_of(module) == package]
    return {package_of(name) for module in modules for name in imports(TREES[module])}


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_from_those_above_it(package):
    assert packages_used_by(package).isdisjoint(PACKAGES[PACKAGES.index(package) + 1 :])


def test_capsules_do_not_depend_on_repair():
    assert "repair" not in packages_used_by("capsules")


def files_matching(pattern):
    files = (SOURCE / "whynan").rglob("*.py")
    found = (file for file in files if re.search(pattern, file.read_text("utf-8"), re.MULTILINE))
    return {file.relative_to(SOURCE / "whynan").as_posix() for file in found}


def test_private_torch_names_stay_in_one_package():
    users = files_matching(r"^ *(from|import) torch[\w.]*\._|^[^#\"\n]*\btorch[\w.]*\._[a-zA-Z]")
    assert {name.partition("/")[0] for name in users} == {"torch_internals"}


def test_only_the_event_layer_hooks_training():
    patches = "BACKWARD|SCALE|SCALER_\\w+|OPTIMIZER_INIT|MODULE_CALL|NEXT_\\w+|START_\\w+|FETCH_\\w+"
    users = files_matching(rf"Patch\.({patches})\b|(?<!def )add_step_hooks\(|register_\w*step_\w+_hook")
    assert {name.partition("/")[0] for name in users} == {"events"}


def test_only_one_module_reads_source_through_linecache():
    assert files_matching(r"^ *(import|from) linecache\b") == {"sources.py"}


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    del homes["WatchCallback"]  # It is the public name of each framework's callback.
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_each_noun_of_the_glossary_lives_where_it_says():
    rows = re.findall(r"^\| \*\*(\w+)\*\* \|.*\| `([\w/]+)\.py` \|$", MANUAL, re.MULTILINE)
    assert len(rows) == 12
    for noun, file in rows:
        assert noun in [
            getattr(node, "name", None) for node in TREES[f"whynan.{file.replace('/', '.')}"].body
        ]


SENTENCES = {"headline", "explanation", "advice", "caveat", "trial", "notes"}
TEXT_METHODS = {
    "startswith",
    "endswith",
    "replace",
    "partition",
    "rpartition",
    "split",
    "find",
    "removeprefix",
}


def reads_of_sentences(tree):
    """The lines at which a finding's sentence is compared, searched or edited."""

    def is_sentence(node):
        if isinstance(node, ast.Attribute) and node.attr == "text":  # A source file has text too.
            return ast.unparse(node.value).rpartition(".")[2] in (
                "symptom",
                "seen",
                "fix",
                "related",
                "alert",
            )
        return isinstance(node, ast.Attribute) and node.attr in SENTENCES

    for node in ast.walk(tree):
        match node:
            case ast.Compare(left, [op, *_], [right, *_]) if not isinstance(op, ast.Is | ast.IsNot):
                is_lookup = isinstance(op, ast.In | ast.NotIn) and getattr(right, "attr", "") == "notes"
                parts = [] if is_lookup else [left, right]
            case ast.Call(ast.Attribute(owner, method), arguments):
                is_regex = method in ("search", "match", "fullmatch", "sub")
                parts = arguments if is_regex else [owner] if method in TEXT_METHODS else []
            case _:
                parts = []
        if any(map(is_sentence, parts)):
            yield node.lineno


def test_nothing_reads_whynans_own_sentences():
    assert [(module, line) for module, tree in TREES.items() for line in reads_of_sentences(tree)] == []


@pytest.mark.parametrize(
    "code", ["'held' in f.headline", "f.fix.text.replace('a', 'b')", "R.search(f.explanation)"]
)
def test_a_read_of_a_sentence_would_be_found(code):
    assert list(reads_of_sentences(ast.parse(code))) == [1]


def test_the_readme_shows_what_the_example_prints():
    command = [sys.executable, "-m", "whynan", "run", "examples/embeddings.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 3
    assert result.stderr.strip() in (ROOT / "README.md").read_text(encoding="utf-8")
