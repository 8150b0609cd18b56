"""What `whynan fix` accepts as a cure. Each run of the script is a fork, to spare importing torch."""

import re
import subprocess

import pytest
from forked_processes import ForkedPopen
from repair_scripts import write_script

from whynan.cli import FOUND, MISUSED, main

BY_HAND = """
w, x, rate = leaf(0.0, 0.0), 3 * torch.randn(16, 2), 0.5
for step in range(200):
    (x @ w - 1).square().mean().backward()
    with torch.no_grad():
        w -= rate * w.grad
"""
ROOT_AT_STEP_3 = """
w = leaf(1.0)
optimizer = torch.optim.SGD([w], lr={rate})
for step in range(40):
    optimizer.zero_grad()
    (w.square() + 1e-9 * (w * (step - 3)).abs().sqrt()).sum().backward()
    optimizer.step()
    {then}
"""


@pytest.fixture
def run_fix(tmp_path, monkeypatch, capfd):
    def run_fix(body, *options, arguments=()):
        script = write_script(tmp_path, body)
        status = main(["fix", *options, script.name, *arguments])
        output = capfd.readouterr()
        return status, output.out, " ".join(output.err.split())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "Popen", ForkedPopen)
    return run_fix


def test_without_apply_the_diff_is_printed_and_no_file_is_edited(run_fix, tmp_path):
    status, diff, told = run_fix(ROOT_AT_STEP_3.format(rate=0.1, then=""))
    assert status == 0 and "it recurs, at step 3" in told and "cured: with this diff it ran for 40" in told
    assert ".abs().clamp(min=1e-12).sqrt()" in diff
    assert "clamp" not in (tmp_path / "train.py").read_text()


def test_an_edited_run_stops_at_the_step_that_was_asked_for(run_fix):
    body = ROOT_AT_STEP_3.format(rate=0.1, then="assert step < 20")
    status, _, told = run_fix(body, "--steps", "10")
    assert status == 0 and "cured" in told


def test_a_root_that_fails_only_on_later_data_is_found_by_the_next_run(run_fix):
    body = """
        for p, n in ((0.0, 1.0), (1.0, 0.0)):
            a = leaf(0.0, 0.0)
            near = (a - p).square().sum().sqrt()
            far = (a - n).square().sum().sqrt()
            (near - far).backward()
    """
    status, diff, told = run_fix(body)
    assert status == 0 and diff.count("clamp(min=1e-12)") == 2, told


def test_a_run_that_stays_finite_but_diverges_is_no_cure(run_fix):
    status, diff, told = run_fix(ROOT_AT_STEP_3.format(rate=1.3, then=""))
    assert (status, diff) == (FOUND, "") and "it stays finite but diverges" in told


def test_a_script_that_then_ends_in_an_error_is_not_cured(run_fix):
    status, _, told = run_fix(ROOT_AT_STEP_3.format(rate=0.1, then="assert step < 20"))
    assert status == FOUND and "no cure: the script ended with status 1: AssertionError" in told


def test_a_second_fault_with_no_edit_is_shown_and_nothing_is_written(run_fix, tmp_path):
    body = ROOT_AT_STEP_3.format(rate=0.1, then="leaf(10.5 - step).log().backward()")
    status, diff, told = run_fix(body, "--apply")
    assert status == FOUND and "clamp" in diff and "the one above remains" in told
    assert "clamp" not in (tmp_path / "train.py").read_text()


def test_a_missing_reset_and_then_too_high_a_rate_are_both_fixed(run_fix):
    status, diff, told = run_fix(BY_HAND)
    assert status == 0, told
    assert "+        w.grad = None" in diff and "w -= rate / 10 * w.grad" in diff


def test_a_file_that_changes_meanwhile_is_not_written(run_fix, tmp_path):
    # A shell stands in for the user's editor, since the script's own writes are contained.
    touch = """if step == 30: import os; os.system("echo '# mine' >> train.py")"""
    status, _, told = run_fix(ROOT_AT_STEP_3.format(rate=0.1, then=touch), "--apply")
    assert status == MISUSED and "has changed since it was read" in told
    source = (tmp_path / "train.py").read_text()
    assert source.endswith("# mine\n") and "clamp" not in source


def test_a_healthy_script_is_run_once(run_fix):
    status, diff, told = run_fix("leaf(1.0).sqrt().backward()")
    assert (status, diff) == (0, "") and "it did not fail" in told and "recurs" not in told


def test_too_few_steps_to_pass_the_failure_are_refused(run_fix):
    status, _, told = run_fix(ROOT_AT_STEP_3.format(rate=0.1, then=""), "--steps", "3")
    assert status == MISUSED and "would stop before the failure" in told


WITH_A_FLAG = """
import argparse
def parse(lr=1e-3):
    parser = argparse.ArgumentParser()
    parser.add_argument("-r", "--learning-rate", type=float, default={default})
    return parser.parse_args()
args = parse({given})
w = leaf(1.0)
optimizer = torch.optim.SGD([w], lr=args.learning_rate)
for step in range(60):
    optimizer.zero_grad()
    w.pow(4).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("default", "given", "edited"), [("3.0", "", "default=0.3)"), ("lr", "lr=3.0", "+args = parse(lr=0.3)")]
)
def test_a_flags_default_is_lowered_and_no_further_than_cures(default, given, edited, run_fix):
    status, diff, told = run_fix(WITH_A_FLAG.format(default=default, given=given))
    assert status == 0 and edited in diff and "learning_rate /" not in diff, told
    assert told.count("trying") > 1


@pytest.mark.parametrize("flag", ["--learning-rate=3", "--learn=3", "-r3"])
def test_a_default_that_was_overridden_is_left_and_the_flag_is_named(flag, run_fix):
    status, diff, told = run_fix(WITH_A_FLAG.format(default="3.0", given=""), arguments=[flag])
    assert status == 0 and "lr=args.learning_rate / 10)" in diff
    assert "also divides any --learning-rate that you pass" in told


def test_of_two_cures_the_one_that_learns_better_is_kept(run_fix):
    body = """
        torch.manual_seed(0)
        layers = nn.Embedding(100, 32), nn.Linear(32, 64), nn.Linear(64, 64), nn.Linear(64, 100)
        model = nn.Sequential(*layers).half()
        optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, fused=True)
        for tokens in torch.randint(100, (60, 8)):
            optimizer.zero_grad()
            F.cross_entropy(model(tokens).float(), tokens).backward()
            optimizer.step()
        """
    status, _, told = run_fix(body)
    ends = [float(end) for end in re.findall(r"no failure; the loss went from \S+ to ([\d.]+)", told)]
    assert status == 0 and len(ends) > 1 and "epsilon" in told and "Lower the learning rate" in told
    assert re.search(rf"in that run the loss went from \S+ to {min(ends):g}\.", told)


def test_a_run_that_has_stopped_learning_is_not_called_cured(run_fix, tmp_path):
    body = """
        w = leaf(0.0, 0.0)
        optimizer = torch.optim.SGD([w], lr=0.1)
        for step in range(30):
            optimizer.zero_grad()
            (w.square().sum().sqrt() - 1).square().backward()
            optimizer.step()
        """
    status, _, told = run_fix(body, "--apply")
    assert status == FOUND and "NOT CURED" in told and "gradients are all 0" in told
    assert "clamp" not in (tmp_path / "train.py").read_text()
