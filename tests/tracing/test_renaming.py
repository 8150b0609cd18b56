"""Renaming a script's variables and adding comments to it leaves its finding as it was."""

import ast
import builtins
import re
import runpy
from pathlib import Path

import pytest
from repair_scripts import findings_of

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
read_cases = runpy.run_path(str(BENCHMARKS / "labels.py"))["read_cases"]
SCRIPTS = {case.name: case.source for case in read_cases([BENCHMARKS / "cases"]) if case.expected}
STEMS = ("mask", "minutes", "inf", "nan", "causal", "scaler", "best_loss")
COMMENT = "# TODO: drop numpy, autocast and create_graph; mask .data with -inf, and print(nan)"
START = "import numpy as np, torch\nw = torch.ones(2, requires_grad=True)\n"
SCRIPTS |= {
    "array": f"{START}a = np.arange(2.0) / [1, 0]\nb = torch.from_numpy(a)\n(w * b).sum().backward()",
    "number": f"{START}a = np.log(np.zeros(2))\nb = torch.tensor(a[0])\n(w + b).sum().backward()",
    "mask": f"{START}a = float('-inf')\nb = torch.tensor([a, a])\n(w + b).softmax(0).sum().backward()",
}


def renamed(source):
    """Return the script with new names for the variables that it assigns, and a comment on every line."""
    names = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)]
    arguments = {node.arg for node in ast.walk(ast.parse(source)) if isinstance(node, ast.arg)}
    assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)} - arguments - set(dir(builtins))
    new = {name: f"{STEMS[at % len(STEMS)]}{at}" for at, name in enumerate(sorted(assigned))}
    lines = source.splitlines()
    for node in sorted(names, key=lambda node: -node.col_offset):
        line = lines[node.lineno - 1]
        lines[node.lineno - 1] = (
            line[: node.col_offset] + new.get(node.id, node.id) + line[node.end_col_offset :]
        )
    strings = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
    inside = {at for node in strings for at in range(node.lineno, node.end_lineno)}
    return "".join(line + ("\n" if at in inside else f"  {COMMENT}\n") for at, line in enumerate(lines, 1))


def blame(source, path):
    path.write_text(source)
    finding = findings_of(path)[0]
    related = [(place.line, place.role) for place in finding.related]
    edits = finding.fix.edits if finding.fix else ()
    texts = "".join(edit.text.replace(COMMENT, "") + "\n" for edit in edits)
    edits = [edit.line for edit in edits[:1]], set(re.findall(r"\.(\w+)", texts))
    return finding.cause, finding.origin.line, finding.phase, finding.step, finding.samples, related, edits


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SCRIPTS)
def test_names_and_comments_do_not_move_the_blame(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = SCRIPTS[name]
    assert blame(renamed(source), tmp_path / "misleading.py") == blame(source, tmp_path / "original.py")
