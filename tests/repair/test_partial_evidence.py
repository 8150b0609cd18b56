"""Where only a part of the operands is tried, or none is left, the report claims no more than that."""

import pytest
import torch
from repair_scripts import findings_of, write_script

from whynan.cli import FOUND, main
from whynan.diagnosis.precision import float64_avoids
from whynan.graph import subsample
from whynan.graph.calls import Call
from whynan.graph.origin_graph import OriginGraph

LOG_OF_ZERO = "(leaf(0.0, 1.0, 4.0) * 2).log().sum().backward()"
ROOT_OF_ZERO = "(leaf(0.0, 1.0, 4.0) * 2).sqrt().sum().backward()"
OVERFLOW = "leaf(100.0, 1.0).exp().sum().log().backward()"


@pytest.fixture
def keep_only(monkeypatch):
    """Have edits and capsules see `change(tensor)` for the operands of the failing call and its forward."""
    seen, real = [], OriginGraph.of

    def keep_only(change):
        def changed(call):
            operands = call.substituted(lambda _, x: change(x) if isinstance(x, torch.Tensor) else x)
            return Call(call.site, operands.args, operands.kwargs, change(call.result))

        def of(evidence, recent=()):
            if evidence is not None and evidence not in seen:
                seen.append(evidence)
                evidence.call = changed(evidence.call)
                evidence.forward = evidence.forward and changed(evidence.forward)
                evidence.ancestors, evidence.saved = [], {}
            return real(evidence, recent)

        monkeypatch.setattr(OriginGraph, "of", of)
        return seen

    return keep_only


@pytest.mark.parametrize("body", [LOG_OF_ZERO, ROOT_OF_ZERO, OVERFLOW])
def test_lost_operands_give_no_trial_no_slice_and_no_verdict_in_float64(body, keep_only, tmp_path):
    seen = keep_only(lambda tensor: tensor.to("meta"))
    (finding,) = findings_of(write_script(tmp_path, body), capsule=tmp_path / "capsules")
    assert not finding.fix.edits and not finding.fix.trial
    assert main(["replay", finding.capsule]) == 1
    assert float64_avoids(seen[0], (0,)) is None


@pytest.mark.parametrize("body", [LOG_OF_ZERO, ROOT_OF_ZERO])
def test_a_trial_on_one_element_says_so(body, keep_only, tmp_path):
    seen = keep_only(lambda tensor: tensor.flatten()[0].clone())
    (finding,) = findings_of(write_script(tmp_path, body), capsule=tmp_path / "capsules")
    assert "clamp(min=1e-12)" in finding.fix.edits[0].text
    assert finding.fix.trial.startswith("Tried on one failing element") and "healthy" not in finding.fix.trial
    assert main(["replay", finding.capsule]) == FOUND
    assert float64_avoids(seen[0], (0,)) is False


def test_a_large_operand_is_tried_on_a_part_that_holds_the_bad_row(tmp_path, monkeypatch):
    monkeypatch.setattr(subsample, "MAX_ELEMENTS", 64)
    body = """
        x = torch.rand(100, 4)
        x[77] = 0
        x.requires_grad_()
        (x / x.square().sum(1, True).sqrt()).sum().backward()
    """
    fix = findings_of(write_script(tmp_path, body))[0].fix
    assert ".clamp(min=1e-12).sqrt()" in fix.edits[0].text
    assert " of the 100 positions along dimension 0 of the recorded operands" in fix.trial
