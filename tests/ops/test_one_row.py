"""A row in the op table is all that an op needs for its diagnosis and its edit."""

import pytest
import torch
from repair_scripts import findings_of, write_script

from whynan.ops import table, traits
from whynan.ops.spec import Interval, OpSpec, SafeForm


def assert_cured(path, finding):
    (edit,) = finding.fix.edits
    lines = path.read_text("utf-8").splitlines()
    lines[edit.line - 1 : edit.end_line] = edit.text.splitlines()
    path.write_text("\n".join([*lines, ""]), "utf-8")
    assert findings_of(path) == []


@pytest.mark.parametrize("pole", [0, 1])
def test_ndtri_at_each_pole(pole, tmp_path):
    path = write_script(tmp_path, f"torch.special.ndtri(leaf(0.3, {pole}.0)).sum().backward()")
    (finding,) = findings_of(path)
    assert (finding.cause, finding.headline) == ("divide-by-zero", f"ndtri was given exactly {pole}")
    assert ".clamp(1e-6, 1 - 1e-6)" in finding.fix.edits[0].text
    assert_cured(path, finding)


@pytest.fixture
def add_row(monkeypatch):
    """`table.add_row` for one test. The operator is forgotten, since an `Op` keeps the row it began with."""
    operator = id(torch.ops.aten.special_modified_bessel_k0.default)

    def add(spec):
        traits.BY_ID.pop(operator, None)
        table.add_row(spec)

    monkeypatch.setattr(table, "BY_NAME", dict(table.BY_NAME))
    yield add
    traits.BY_ID.pop(operator, None)


def test_a_new_row_gives_a_diagnosis_a_precursor_and_an_edit(add_row, tmp_path):
    body = """
        import whynan
        distance = torch.tensor([-0.5, 2.0]).relu()
        whynan.check(torch.special.modified_bessel_k0(distance))
    """
    path = write_script(tmp_path, body)
    (before,) = findings_of(path)
    assert "no rule" in before.explanation and not before.fix.edits

    name = "modified_bessel_k0"
    add_row(
        OpSpec(name, kernels=(f"special_{name}",), domain=Interval(0), poles=(0,), safe_form=SafeForm.CLAMP)
    )
    (finding,) = findings_of(path)
    assert (finding.cause, finding.headline) == ("divide-by-zero", f"{name} was given exactly 0")
    assert [related.mechanism for related in finding.related] == ["clamp"]
    assert_cured(path, finding)
