"""Programs that make a NaN, test for it and carry on."""

import pytest

MODES = pytest.mark.parametrize("mode", [(), ("--watch",)], ids=["run", "watch"])
START = """\
import math, torch
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""
SCALER = (
    START
    + """
for step in range(30):
    scale = 3e38 if {overflows} else 1.0
    optimizer.zero_grad()
    (model(torch.tensor([900.0, -900.0])).sin().sum() * scale).backward()
    if {test}:
        print("skipped", step)
        continue
    optimizer.step()
    print("weight", model.weight.sum().item())
"""
)
BY_TENSOR = "not all(p.grad.isfinite().all() for p in model.parameters())"
BY_NUMBER = "not math.isfinite(model.weight.grad.norm().item())"
SAMPLER = """
import torch
position = torch.ones(1)
for turn in range(40):
    proposal = (position + (-5.0 if turn % 8 == 5 else 0.01)).requires_grad_()
    (force,) = torch.autograd.grad(proposal.sqrt().sum(), proposal)
    if not force.isnan().any():
        position = proposal.detach()
"""
SOLVER = """
import math, torch
level, size = torch.ones(()), 2.0
for _ in range(20):
    error = float((level - size).sqrt())
    if math.isnan(error):
        size /= 4
"""


def is_handled(result):
    said = result.stderr.count("your program handled")
    return (result.returncode, result.findings, bool(result.report["handled"]), said) == (0, [], True, 1)


@MODES
@pytest.mark.parametrize("test", [BY_TENSOR, BY_NUMBER])
@pytest.mark.parametrize("overflows", ["step < 2", "step in (9, 10, 20)", "step in (9, 29)"])
def test_a_loss_scaler_is_left_alone(write, run, mode, test, overflows):
    write(SCALER.format(test=test, overflows=overflows))
    result = run(*mode, "train.py")
    assert is_handled(result), result.stderr
    assert "skipped" in result.stdout and result.stdout.count("weight") + result.stdout.count("skipped") == 30


@MODES
@pytest.mark.parametrize("program", [SAMPLER, SOLVER], ids=["sampler", "solver"])
def test_a_rejected_proposal_is_left_alone(write, run, mode, program):
    write(program)
    result = run(*mode, "train.py")
    assert is_handled(result), result.stderr


@MODES
def test_a_gradient_that_is_not_tested_stops_the_run_before_the_weights(write, run, mode):
    write(SCALER.format(test="False", overflows="step == 9"))
    result = run(*mode, "train.py")
    assert result.returncode == 3 and result.findings[0]["step"] == 9
    assert result.findings[0]["symptom"]["kind"] == "gradient" and "nan" not in result.stdout


@MODES
def test_a_program_that_never_recovers_has_a_finding(write, run, mode):
    write(SCALER.format(test=BY_TENSOR, overflows="step >= 9").replace("range(30)", "range(90)"))
    result = run(*mode, "train.py")
    assert result.returncode == 3 and result.findings[0]["origin"] and not result.report["handled"]


@MODES
def test_an_explicit_raise_stops_at_the_first_bad_gradient(write, run, mode):
    write(SCALER.format(test=BY_TENSOR, overflows="step == 9"))
    result = run(*mode, "--on-failure", "raise", "train.py")
    assert result.returncode == 3 and result.stdout.count("weight") == 9


@MODES
@pytest.mark.parametrize("test", ["loss.isnan()", "math.isnan(loss.item())"])
def test_a_step_that_is_dropped_for_its_loss_is_a_finding(write, run, mode, test):
    write(f"""{START}
for step in range(8):
    loss = (model(torch.ones(2)).square() - 9 * (step == 1)).sqrt().sum()
    if {test}:
        continue
    optimizer.zero_grad()
    (loss / 2).backward()
    optimizer.step()
print("done")
""")
    result = run(*mode, "train.py")
    assert (result.returncode, result.stdout, result.findings[0]["cause"]) == (3, "done\n", "domain")


def test_a_test_that_is_only_recorded_does_not_handle_anything(write, run):
    write("""
        import torch
        verdicts = []
        for value in (-1.0, 1.0):
            verdicts.append(bool(torch.tensor(value).sqrt().isfinite()))
        """)
    assert run("train.py").returncode == 3


def test_a_value_that_does_harm_after_one_that_was_handled_has_its_own_step(write, run):
    write(SCALER.format(test=f"step < 5 and {BY_TENSOR}", overflows="step in (2, 9)"))
    result = run("train.py")
    assert (result.returncode, result.findings[0]["step"]) == (3, 8)


@MODES
@pytest.mark.parametrize(
    ("after", "status"),
    [
        ("print(all(map(math.isfinite, errors)), [math.isnan(each) for each in errors])", 3),
        ("print(min(each for each in errors if math.isfinite(each)))", 0),
    ],
    ids=["reported", "left out"],
)
def test_a_test_after_the_loop_handles_a_value_only_if_it_decides_something(write, run, mode, after, status):
    write(f"""{START}
errors = []
for step in range(12):
    optimizer.zero_grad()
    model(torch.ones(2)).square().sum().backward()
    optimizer.step()
    with torch.no_grad():
        errors.append((model(torch.ones(2)).abs() / (step != 6)).item())
{after}
""")
    assert run(*mode, "train.py").returncode == status
