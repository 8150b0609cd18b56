"""Random programs with harmless decoys and one planted fault, whose line must get the blame."""

import linecache
import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from traced_runs import assert_unchanged, failure, mark

SEEDED = settings(max_examples=120, derandomize=True, deadline=None, database=None)

# Each line makes a finite 4 x 4 tensor of moderate size from the earlier ones {a} and {b}.
ORDINARY = [
    "{a} + {b}",
    "{a} * {b}.tanh()",
    "{a}.tanh() @ {b}.tanh()",
    "{a}.softmax(-1)",
    "{a}.T.contiguous().roll(1, 0)",
    "torch.cat([{a}, {b}], 1).view(4, 2, 4).mean(1)",
    "{a}[torch.tensor([3, 1, 0, 2])]",
    "{a}.clone().add_({b}).mul_(0.5)",
    "{a}.cumsum(1) / 4",
    "torch.nn.functional.layer_norm({a}, [4])",
    "torch.zeros(4, 4).index_add(0, torch.tensor([0, 0, 1, 3]), {a})",
    "{a}.double().sin().float()",
]
DECOYS = [
    "{a}.masked_fill(upper, -math.inf).softmax(-1)",
    "({a} + (~upper).float().log()).softmax(-1) @ {b}.tanh()",
    "{a} * torch.where(eye, eye / eye.float(), 1.0)",
    "torch.cat([{a}, torch.zeros(4, 4) / 0])[:4]",
    "torch.stack([(zeros - 1).sqrt(), {a}]).flip(0).clone()[0]",
    "torch.minimum({a}, 1 / zeros)",
    "{a} + (1 / eye.float()).nan_to_num(posinf=0.0)",
    "torch.cat([zeros.log(), {a}], 1).logsumexp(1, keepdim=True) - {b}.tanh()",
]
# The one bad element is where `spot` is 1. {a}.sin() * (1 - spot) is exactly 0 there.
FAULTS = [
    ("domain", "({a}.sin() + 2 - 4 * spot).log()"),
    ("domain", "torch.acos({a}.sin() / 2 + 2 * spot)"),
    ("domain", "({a}.sin() + 2 - 4 * spot) ** 0.3"),
    ("divide-by-zero", "{a} * (1 - spot) / (1 - spot)"),
    ("divide-by-zero", "(({a}.sin() + 2) * (1 - spot)).clone().div_(1 - spot)"),
    ("overflow", "({a}.sin() + 100 * spot).exp()"),
    ("empty-reduction", "{a} + {b}[:0].mean()"),
    ("singular-gradient", "(({a}.sin() + 2) * (1 - spot)).sqrt()"),
    ("masked-branch", "torch.where(spot > 0, 0, ({a}.sin() + 2 - 4 * spot).sqrt())"),
    ("infinite-constant", "{a}.masked_fill(spot.sum(1, keepdim=True) > 0, -math.inf).softmax(-1)"),
]
PRELUDE = """\
def program():
    t0 = torch.randn(4, 4, requires_grad=True)
    zeros, eye, upper = torch.zeros(4, 4), torch.eye(4).bool(), torch.ones(4, 4).triu(1).bool()
    spot = (torch.arange(16) == {spot}).float().view(4, 4)
"""
harmless_lines = st.lists(st.sampled_from(ORDINARY) | st.sampled_from(DECOYS), max_size=6)


def build(data, templates, fault=None):
    """Each line reads the one before it, and any earlier one, so the fault is on the way to the loss."""
    source = PRELUDE.format(spot=data.draw(st.integers(0, 15)))
    for number, template in enumerate(templates):
        expression = template.format(a=f"t{number}", b=f"t{data.draw(st.integers(0, number))}")
        source += f"    t{number + 1} = {expression}{'  # origin' if number == fault else ''}\n"
    last = len(templates) if fault is None else f"{len(templates)} + t{fault + 1}"
    source += f"    ((t{last}) * torch.rand(4, 4)).sum().backward()\n    return t0.grad\n"
    name, namespace = f"generated_{hash(source):x}.py", {"torch": torch, "math": math}
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), namespace)
    return namespace["program"]


@SEEDED
@given(harmless_lines, st.sampled_from(FAULTS), harmless_lines, st.data())
def test_the_planted_fault_gets_the_blame(before, fault, after, data):
    cause, template = fault
    findings = failure(build(data, [*before, template, *after], len(before))).findings
    assert [(mark(finding.origin), finding.cause) for finding in findings] == [("origin", cause)]


@SEEDED
@given(harmless_lines, st.data())
def test_decoys_alone_raise_no_alarm_and_change_no_bit(lines, data):
    assert_unchanged(build(data, lines))
