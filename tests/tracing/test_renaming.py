"""Renaming a script's variables and adding comments to it leaves its finding as it was."""

import ast
import builtins
import itertools
import runpy
from pathlib import Path

import pytest
from traced_runs import failure

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SAMPLE = """alignment_unreachable_cell max_pool_empty_sentence metric_nan_then_real_fault
missing_labels_times_mask policy_masked_entropy schedule_negative_root table_constant_column"""
read_cases = runpy.run_path(str(BENCHMARKS / "labels.py"))["read_cases"]
SCRIPTS = {c.name: c.source for c in read_cases([BENCHMARKS / "cases" / f"{n}.py" for n in SAMPLE.split()])}
START = "import numpy as np, torch\nw = torch.ones(2, requires_grad=True)\n"
SCRIPTS |= {
    "array": f"{START}a = np.arange(2.0) / [1, 0]\nb = torch.from_numpy(a)\n(w * b).sum().backward()",
    "number": f"{START}a = np.log(np.zeros(2))\nb = torch.tensor(a[0])\n(w + b).sum().backward()",
    "mask": f"{START}a = float('-inf')\nb = torch.tensor([a, a])\n(w + b).softmax(0).sum().backward()",
}


def renamed(source, stem, comment):
    """Return the script with new names for the variables that it assigns, and a comment on every line."""
    names = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)]
    arguments = {node.arg for node in ast.walk(ast.parse(source)) if isinstance(node, ast.arg)}
    assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)} - arguments - set(dir(builtins))
    new = dict(zip(sorted(assigned), (f"{stem}_{number}" for number in itertools.count()), strict=False))
    lines = source.splitlines()
    for node in sorted(names, key=lambda node: -node.col_offset):
        line = lines[node.lineno - 1]
        lines[node.lineno - 1] = (
            line[: node.col_offset] + new.get(node.id, node.id) + line[node.end_col_offset :]
        )
    return "".join(f"{line}  {comment}\n" for line in lines)


def blame(source, path):
    path.write_text(source)
    finding = failure(lambda: runpy.run_path(str(path), run_name="__main__")).finding
    related = [(place.line, place.role) for place in finding.related]
    edits = [edit.line for edit in finding.fix.edits] if finding.fix else []
    return finding.cause, finding.origin.line, finding.phase, finding.step, finding.samples, related, edits


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", SCRIPTS)
def test_names_and_comments_do_not_move_the_blame(name, tmp_path):
    source = SCRIPTS[name]
    expected = blame(source, tmp_path / "original.py")
    assert blame(renamed(source, "v", ""), tmp_path / "plain.py") == expected
    misleading = renamed(source, "min_mask_inf_nan", "# mask with -inf, and print(nan)")
    assert blame(misleading, tmp_path / "misleading.py") == expected
