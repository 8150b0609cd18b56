"""Changes to source text keep its meaning where they should, and its formatting everywhere else."""

import ast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whynan.repair import templates
from whynan.repair.source import SourceFile, edits_for
from whynan.repair.usage import module_spelling, usage
from whynan.repair.variables import resolve


def source(text):
    return SourceFile("train.py", text, ast.parse(text))


def find(file, text):
    return next(n for n in ast.walk(file.tree) if isinstance(n, ast.expr) and file.text_of(n) == text)


def expressions(leaf):
    forms = ["{} + {}", "{} - {}", "{} * {}", "{} / {}", "{} ** {}", "-{}", "{} if c else {}", "{}.f({})"]
    forms += ["{}[{}]", "g({}, k={})", "{} < {}", "{}\n  @ {}", "not {}"]

    def combine(inner):
        return st.builds(
            lambda form, a, b: form.format(f"({a})", f"({b})"), st.sampled_from(forms), inner, inner
        )

    return st.recursive(leaf, combine, max_leaves=4)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    context=expressions(st.sampled_from(["hole", "é", "2"])).filter(lambda text: "hole" in text),
    part=expressions(st.sampled_from(["a", "1", "1.5"])),
    template=st.sampled_from(["{x}.clamp(min=0)", "{x} + 1e-8", "-{x}", "max({x}, 1)", "{x} ** {x}"]),
    tidy=st.booleans(),
)
def test_a_filled_template_means_what_full_parentheses_would(context, part, template, tidy):
    text = f"y = ({context})\n"
    file = source(ast.unparse(ast.parse(text)) + "\n" if tidy else text)
    hole = find(file, "hole")
    change = file.replace_expression(hole, templates.fill(template, file, hole, {"x": part}))
    careful = file.replace(hole, "(" + template.format(x=f"({part})") + ")")
    assert ast.dump(ast.parse(file.changed([change]))) == ast.dump(ast.parse(file.changed([careful])))


@pytest.mark.parametrize(
    ("text", "target", "new", "expected"),
    [
        ("y = (a + b).sqrt()", "a + b", "(a + b).clamp(min=0)", "y = (a + b).clamp(min=0).sqrt()"),
        ("y = f(a)", "a", "a + 1", "y = f(a + 1)"),
        ("y = x / b  # ratio", "b", "b + 1", "y = x / (b + 1)  # ratio"),
        ("größe = 'é' * b", "b", "c", "größe = 'é' * c"),
    ],
)
def test_no_parentheses_are_added_or_left_without_need(text, target, new, expected):
    file = source(text)
    assert file.changed([file.replace_expression(find(file, target), new)]) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("f()", "f(k=1)"),
        ("f(a, k=0)", "f(a, k=1)"),
        ("f(a, (b + c))", "f(a, (b + c), k=1)"),
        ("f(a,)", "f(a, k=1,)"),
        ("f(\n\ta,\n\tb,  # :)\n)", "f(\n\ta,\n\tb,  # :)\n\tk=1,\n)"),
        ("f(a,\n  b)", "f(a,\n  b,\n  k=1)"),
    ],
)
def test_a_keyword_follows_the_layout_of_its_call(text, expected):
    file = source(text)
    assert file.changed([file.set_keyword(file.tree.body[0].value, "k", "1")]) == expected


def test_statements_are_inserted_inside_their_block():
    file = source("if a: b()\nif a:\n\tc()  # why\n")
    inline, own_line = (statement.body[0] for statement in file.tree.body)
    changes = [
        insert(each, "z()")
        for each in (inline, own_line)
        for insert in (file.insert_before, file.insert_after)
    ]
    assert file.changed(changes) == "if a: z(); b(); z()\nif a:\n\tz()\n\tc()  # why\n\tz()\n"


def test_changes_become_edits_of_whole_lines():
    file = source("x = a + b\ny = 0\nz = f(\n  c)\n")
    changes = [file.replace(find(file, name), name.upper()) for name in "abc"]
    edits = [(edit.line, edit.end_line, edit.before, edit.text) for edit in edits_for(changes)]
    assert edits == [(1, 1, "x = a + b", "x = A + B"), (4, 4, "  c)", "  C)")]
    assert edits_for([file.replace(find(file, "a"), "(")]) == ()


@pytest.mark.parametrize(
    ("imports", "expected"),
    [
        ("import torch", "torch.nn.functional"),
        ("import torch as th", "th.nn.functional"),
        ("import torch\nfrom torch import nn", "nn.functional"),
        ("import torch.nn.functional as fn", "fn"),
        ("from torch.nn import functional as F", "F"),
        ("import numpy\ndef other():\n    import torch", None),
    ],
)
def test_modules_are_spelled_as_the_file_imports_them(imports, expected):
    file = source(f"{imports}\ny = x")
    assert module_spelling(file, find(file, "x"), "torch.nn.functional") == expected


@pytest.mark.parametrize("call", ["a.div(b)", "th.div(a, b)", "a / b", "over(a, b)", "th.Tensor.div(a, b)"])
def test_every_spelling_of_an_op_is_one_usage(call):
    file = source(f"import torch as th\nfrom torch import true_divide as over\n{call}")
    use = usage(file, find(file, call))
    assert (use.name, [file.text_of(operand) for operand in use.operands]) == ("div", ["a", "b"])


@pytest.mark.parametrize(
    ("between", "resolved"),
    [("q = 1", "f(x)"), ("p += 1", "p"), ("p[0] = 1", "p"), ("p.mul_(2)", "p"), ("if c: p = 2", "p")],
)
def test_a_variable_is_followed_only_while_it_is_certain(between, resolved):
    file = source(f"p = f(x)\n{between}\ng(p)")
    assert file.text_of(resolve(file, file.tree.body[-1].value.args[0])) == resolved
