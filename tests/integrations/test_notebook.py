"""One notebook, run once on a real kernel."""

import os
import re

import pytest

from whynan.reports.causes import page

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")

CELLS = {
    "define": "import torch, whynan\n\ndef length(x):\n    return x.square().sum().sqrt()",
    "with": "x = torch.zeros(2, requires_grad=True)\nwith whynan.trace():\n    length(x).backward()",
    "finding": "import sys\nsys.last_value.finding",
    "load": "%load_ext whynan",
    "magic": "%%whynan\n\nw = torch.ones(2, requires_grad=True)\n(w - 2).log().sum().backward()\nafter = 1",
    "names": "w.tolist(), 'after' in globals()",
    "healthy": "%%whynan\n%env COLOUR=blue\ny = torch.ones(2)\n(y * 3).tolist()",
    "silenced": "%%whynan\ny * 3;",
    "shown": "%%whynan\n(y * 100).exp()",
    "warn": "%%whynan --on-failure warn\nwhynan.check((y - 1).log())\nprint('went on')",
    "error": "%%whynan\nz = 1\n{}['absent']",
    "syntax": "%%whynan\nz = 1\nz = = 2",
    "usage": "%%whynan --on-failure never\nz = 3",
    "inplace": "%%whynan\ngate = w.sigmoid()\ngate *= 2\ngate.sum().backward()",
    "twice": "%%whynan\nloss = (w - 1).reciprocal().sum()\nloss.item()\nloss.backward()",
    "diverges": f"%%whynan\n{page('divergence').example}",
    "untraced": "print((y - 1).log().tolist(), z)",
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager

    folder = tmp_path_factory.mktemp("notebook")
    # With no kernel folders to search, the kernel is this interpreter's own.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(text) for text in CELLS.values()])
    client = nbclient.NotebookClient(notebook, km=manager, timeout=120, allow_errors=True)
    client.execute(cwd=str(folder), env={**os.environ, "IPYTHONDIR": str(folder)}, cleanup_kc=True)
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def cell(name):
    return f"In[{list(CELLS).index(name) + 1}]"


def of_kind(outputs, kind):
    return [output for output in outputs if output.output_type == kind]


def traceback_in(outputs):
    (error,) = of_kind(outputs, "error")
    return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error.traceback))


def printed(outputs):
    return "".join(output.text for output in of_kind(outputs, "stream"))


def test_trace_shows_the_page_once_without_the_extension(outputs):
    (shown,) = of_kind(outputs["with"], "display_data")
    for form in ("text/html", "text/plain"):
        assert "singular-gradient" in shown.data[form]
        assert f"{cell('define')}:4" in shown.data[form]
    assert "<mark>x.square().sum().sqrt()</mark>" in shown.data["text/html"]


def test_the_cell_still_fails_and_its_error_holds_the_report(outputs):
    (error,) = of_kind(outputs["with"], "error")
    assert error.ename == "NonFiniteError"
    assert "[singular-gradient]" in error.evalue


@pytest.mark.parametrize("name", ["with", "magic"])
def test_no_frame_of_the_notebook_or_of_whynan_is_shown(outputs, name):
    (shown,) = of_kind(outputs[name], "display_data")
    text = shown.data["text/plain"] + traceback_in(outputs[name])
    assert not re.search(r"ipykernel|IPython|run_cell_magic|\.py\b", text)


def test_a_finding_displays_as_the_page(outputs):
    (result,) = outputs["finding"]
    assert "<h1>" in result.data["text/html"]
    assert result.data["text/plain"].startswith("whynan: ")


def test_the_magic_counts_lines_as_the_editor_does(outputs):
    (shown,) = of_kind(outputs["magic"], "display_data")
    assert f"{cell('magic')}:4" in shown.data["text/plain"]
    assert "<mark>(w - 2).log()</mark>" in shown.data["text/html"]


def test_the_magic_runs_in_the_notebooks_namespace_and_stops_at_the_failure(outputs):
    assert outputs["names"][0].data["text/plain"] == "([1.0, 1.0], False)"


def test_a_healthy_cell_behaves_as_without_the_magic(outputs):
    assert of_kind(outputs["healthy"], "execute_result")[0].data["text/plain"] == "[3.0, 3.0]"
    assert "COLOUR=blue" in printed(outputs["healthy"])
    assert "found no NaN or Inf" in printed(outputs["healthy"])
    assert not of_kind(outputs["silenced"], "execute_result")


def test_displaying_a_bad_tensor_is_a_symptom(outputs):
    (shown,) = of_kind(outputs["shown"], "display_data")
    assert "[overflow]" in shown.data["text/plain"]
    assert "inf" in of_kind(outputs["shown"], "execute_result")[0].data["text/plain"]


def test_warn_shows_the_page_and_goes_on(outputs):
    (shown,) = of_kind(outputs["warn"], "display_data")
    assert "divide-by-zero" in shown.data["text/html"]
    assert printed(outputs["warn"]) == "went on\n"


@pytest.mark.parametrize(("name", "error"), [("error", "KeyError"), ("syntax", "SyntaxError")])
def test_the_users_own_error_points_at_their_line(outputs, name, error):
    text = traceback_in(outputs[name])
    assert error in text
    assert f"{cell(name)}, line 3" in text


def test_an_error_that_whynan_explains_is_not_hidden(outputs):
    assert "modified by an inplace operation" in traceback_in(outputs["inplace"])
    (shown,) = of_kind(outputs["inplace"], "display_data")
    assert "<mark>gate *= 2</mark>" in shown.data["text/html"]


def test_a_fault_that_is_reported_and_then_stops_the_cell_is_displayed_once(outputs):
    (shown,) = of_kind(outputs["twice"], "display_data")
    assert "the loss is inf" in shown.data["text/plain"]


def test_a_divergence_comes_with_its_charts(outputs):
    (shown,) = of_kind(outputs["diverges"], "display_data")
    assert "onset at step" in shown.data["text/html"]


def test_a_bad_option_runs_nothing_and_later_cells_are_not_traced(outputs):
    assert "invalid choice" in printed(outputs["usage"])
    assert printed(outputs["untraced"]) == "[-inf, -inf] 1\n"
    assert len(outputs["untraced"]) == 1
