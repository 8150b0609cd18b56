"""A file that changes during the run is quoted as it ran, or not at all."""

import importlib
import sys

import pytest
import torch

import whynan

MODEL = "def spread(values):\n    return values.square().sum().sqrt()\n"
LINE = MODEL.splitlines()[1]
CHANGES = {
    "shifted": "path.write_text('# a new line\\n' + path.read_text())",
    "same length": "path.write_text(path.read_text().replace('sqrt', 'tanh'))",
    "broken": "path.write_text('def (')",
    "removed": "path.unlink()",
}
LOOP = """
weight = torch.zeros(3, requires_grad=True)
optimizer = torch.optim.SGD([weight])
for x in torch.utils.data.DataLoader(torch.ones(2, 3)):
    spread(weight * x).backward()
    optimizer.step()
"""


@pytest.mark.parametrize("mode", [[], ["--watch"]], ids=["traced", "watched"])
@pytest.mark.parametrize("file", ["train.py", "model.py"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_is_quoted_and_edited_as_it_ran(change, file, mode, write, run):
    write(MODEL, "model.py")
    start = MODEL if file == "train.py" else "from model import spread\n"
    write(
        f"{start}import linecache, pathlib, torch\npath = pathlib.Path({file!r})\n{CHANGES[change]}\n"
        f"linecache.clearcache()\n{LOOP}"
    )
    (finding,) = run(*mode, "train.py").findings
    assert (finding["origin"]["line"], finding["origin"]["source"]) == (2, LINE)
    assert [edit["before"].rstrip() for edit in finding["fix"]["edits"]] == [LINE]


def test_the_programs_own_traceback_shows_the_file_as_python_does(write, run, python):
    script = """
        import pathlib, traceback, torch
        torch.ones(1).exp()
        path = pathlib.Path(__file__)
        path.write_text("# a new line\\n" + path.read_text())
        traceback.print_stack(limit=1)
        raise KeyError
    """
    write(script)
    plain = python("train.py").stderr
    write(script)
    assert run("train.py").stderr == plain


def test_a_module_with_a_syntax_error_fails_as_under_python(write, python):
    write("def (", "model.py")
    write("import model")
    assert python("-m", "whynan", "run", "train.py").stderr == python("train.py").stderr


def test_a_script_that_imports_whynan_keeps_its_text_from_then_on(write, python):
    write(
        f"{MODEL}import pathlib, whynan, torch\npath = pathlib.Path(__file__)\n{CHANGES['shifted']}\n"
        "with whynan.trace(on_failure='warn') as t: spread(torch.zeros(1).requires_grad_()).backward()\n"
        "print(t.findings[0].origin.source)"
    )
    assert python("train.py").stdout == LINE + "\n"


@pytest.fixture
def model(write, tmp_path, monkeypatch):
    write(MODEL, "edited_model.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("edited_model")
    del sys.modules["edited_model"]


def finding_of(spread, before_the_op=lambda: None):
    with pytest.raises(whynan.NonFiniteError) as caught, whynan.trace():
        before_the_op()
        spread(torch.zeros(3, requires_grad=True)).backward()
    return caught.value.finding


@pytest.mark.parametrize("change", CHANGES)
def test_a_trace_keeps_the_text_of_a_module_that_has_yet_to_run(change, model, tmp_path):
    path = tmp_path / "edited_model.py"
    assert finding_of(model.spread, lambda: exec(CHANGES[change], {"path": path})).origin.source == LINE


@pytest.mark.parametrize("change", CHANGES)
def test_a_text_that_was_lost_before_the_trace_is_neither_quoted_nor_edited(change, model, tmp_path):
    exec(CHANGES[change], {"path": tmp_path / "edited_model.py"})
    finding = finding_of(model.spread)
    assert (finding.cause, finding.origin.line, finding.origin.source) == ("singular-gradient", 2, "")
    assert not finding.fix.edits
    assert all("not quoted" in text for text in finding._repr_mimebundle_().values())


def test_each_version_of_a_reloaded_module_is_quoted_as_itself(model, write):
    old = model.spread
    assert finding_of(old).origin.source == LINE
    write(MODEL.replace("square()", "abs()"), "edited_model.py")
    assert "abs()" in finding_of(importlib.reload(model).spread).origin.source
    assert finding_of(old).origin.source == LINE


def test_a_guard_keeps_the_text_for_its_replay(model, tmp_path):
    layer = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(layer.parameters())

    @whynan.guard(layer, optimizer)
    def step(x):
        model.spread(layer(x)).backward()
        optimizer.step()

    (tmp_path / "edited_model.py").unlink()
    with pytest.raises(whynan.NonFiniteError) as caught:
        step(torch.zeros(1))
    assert caught.value.finding.origin.source == LINE
