"""A report names the op and its operands however the call is spelled."""

import pytest
from repair_scripts import findings_of, write_script

SPELLINGS = [
    ("top / bottom", "div", ["top", "bottom"]),
    ("top.divide(bottom)", "divide", ["top", "bottom"]),
    ("th.div(top, bottom)", "div", ["top", "bottom"]),
    ("over(top, bottom)", "true_divide", ["top", "bottom"]),
    ("torch.div(*[top, bottom])", "div", ["numerator", "denominator"]),
    ("(top\n    .abs()\n    .div(bottom))", "div", ["numerator", "bottom"]),
    ("top / (top < 0)", "div", ["top", "(top < 0)"]),
    ("2 / bottom", "div", ["bottom"]),
    ("3e38 * top", "mul", ["top", "constant"]),
    ("-3e38 - top * 1e38", "sub", ["top * 1e38"]),
]


@pytest.mark.parametrize(("expression", "op", "names"), SPELLINGS)
def test_the_op_and_its_operands_are_named(expression, op, names, tmp_path):
    lines = [
        "import torch as th, whynan",
        "from torch import true_divide as over",
        "top, bottom = torch.tensor([2.0]), torch.zeros(1)",
        f"whynan.check({expression})",
    ]
    (finding,) = findings_of(write_script(tmp_path, "\n".join(lines)))
    assert (finding.origin.op, [operand.name for operand in finding.elements.operands]) == (op, names)
