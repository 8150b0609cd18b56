"""The source keeps to docs/architecture.md, and the README shows a real report."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "whynan"
TABLE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").partition("## The way")[0]
PACKAGES = re.findall(r"^\| `(\w+)` \|", TABLE, re.MULTILINE)


def imports(package):
    for file in [*SOURCE.glob(f"{package}.py"), *SOURCE.glob(f"{package}/**/*.py")]:
        for statement in ast.parse(file.read_text(encoding="utf-8")).body:
            if isinstance(statement, ast.ImportFrom):
                yield from (f"{statement.module}.{alias.name}" for alias in statement.names)
            elif isinstance(statement, ast.Import):
                yield from (alias.name for alias in statement.names)


def test_every_package_is_in_the_table():
    assert {path.stem for path in SOURCE.glob("[a-z]*") if path.name != "py.typed"} == set(PACKAGES)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_from_those_above_it(package):
    used = {name.split(".")[1] for name in imports(package) if name.startswith("whynan.")}
    assert used.isdisjoint(PACKAGES[PACKAGES.index(package) + 1 :])


def test_private_torch_names_stay_in_one_package():
    private = re.compile(r"^ *(from|import) torch[\w.]*\._|^[^#\"\n]*\btorch[\w.]*\._[a-zA-Z]", re.MULTILINE)
    users = {file.parent.name for file in SOURCE.rglob("*.py") if private.search(file.read_text("utf-8"))}
    assert users == {"torch_internals"}


def test_the_readme_shows_what_the_example_prints():
    command = [sys.executable, "-m", "whynan", "run", "examples/embeddings.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 3
    assert result.stderr.strip() in (ROOT / "README.md").read_text(encoding="utf-8")
