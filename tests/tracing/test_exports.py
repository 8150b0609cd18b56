"""An export is the same under whynan as without it, and whynan works again afterwards."""

import contextlib
import io

import pytest
import torch
from functorch.compile import aot_module
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.flop_counter import FlopCounterMode
from traced_runs import diagnose, leaf

import whynan

pytestmark = pytest.mark.filterwarnings("ignore")


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm, self.head = nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2), nn.Linear(4, 3)

    def forward(self, x):
        scores = self.head(self.norm(self.convolution(x)).flatten(1))
        return scores.masked_fill(torch.arange(3) == 0, -torch.inf).softmax(-1)


def kinds(traced):
    return [node.kind() for node in traced.inlined_graph.nodes()]


def by_trace(model, x):
    return kinds(torch.jit.trace(model, x))


def by_trace_of_a_function(model, x):
    return kinds(torch.jit.trace(lambda t: torch.conv1d(t, t[:1, :, :2]).tanh(), x))


def by_trace_module(model, x):
    return kinds(torch.jit.trace_module(model, {"forward": (x,)}))


def by_trace_module_with_keywords(model, x):
    return kinds(torch.jit.trace_module(model, {"forward": {"x": x}}, example_inputs_is_kwarg=True))


def by_fx(model, x):
    return torch.fx.symbolic_trace(model).code


def by_make_fx(model, x):
    return make_fx(model)(x).code


def by_make_fx_of_a_gradient(model, x):
    return make_fx(lambda t: torch.autograd.grad(model(t).square().sum(), t))(x.requires_grad_()).code


def by_export(model, x):
    return torch.export.export(model, (x,)).run_decompositions().graph_module.code


def by_strict_export(model, x):
    return torch.export.export(model, (x,), strict=True).graph_module.code


def by_torchscript_onnx(model, x):
    torch.onnx.export(model, (x,), saved := io.BytesIO(), dynamo=False)
    return saved.getvalue()


def by_onnx(model, x):
    return torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto.SerializeToString()


def with_any_batch_size(model, x, **options):
    return torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},), **options)


def code_and_sizes(program):
    return program.graph_module.code, list(program.range_constraints.values())


def by_dynamic_export(model, x):
    program = with_any_batch_size(model, x).run_decompositions()
    return code_and_sizes(program), program.module()(torch.ones(5, 1, 4)).tolist()


def by_strict_dynamic_export(model, x):
    return code_and_sizes(with_any_batch_size(model, x, strict=True).run_decompositions())


def by_dynamic_onnx(model, x):
    program = torch.onnx.export(model, (x,), dynamic_shapes=({0: "batch"},), dynamo=True, verbose=False)
    return program.model_proto.SerializeToString()


def by_symbolic_make_fx(model, x):
    graph = make_fx(model, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x)
    return graph.code, graph.shape_env.format_guards()


def by_aot_autograd(model, x):
    graphs = []

    def keep(graph, inputs):
        graphs.append((graph.code, [str(each.shape) for each in inputs if torch.is_tensor(each)]))
        return graph

    aot_module(model, keep, dynamic=True)(x).sum().backward()
    return graphs


EXPORTERS = [value for name, value in list(globals().items()) if name.startswith("by_")]


def exported(export):
    torch.manual_seed(0)
    return export(Masked().eval(), torch.randn(3, 1, 4))


@pytest.mark.parametrize("export", EXPORTERS)
def test_an_export_is_unchanged_and_tracing_goes_on_after_it(export):
    plain = exported(export)

    def program():
        assert exported(export) == plain
        leaf(0.0).log().sum().backward()  # origin

    diagnose(program)


@pytest.mark.parametrize("in_fake_mode", [True, False])
def test_a_training_step_on_symbolic_sizes_fixes_none_of_them(in_fake_mode):
    def guards():
        model = Masked()
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        x = mode.from_tensor(torch.randn(5, 1, 4), static_shapes=False)
        with mode:
            weights = {
                name: mode.from_tensor(each) for name, each in model.state_dict(keep_vars=True).items()
            }
        with mode if in_fake_mode else contextlib.nullcontext():
            optimizer = torch.optim.Adam([each for each in weights.values() if each.requires_grad])
            output = torch.func.functional_call(model, weights, x)
            output.square().sum().backward()
            optimizer.step()
        return str(output.shape), mode.shape_env.format_guards()

    plain = guards()
    assert plain[0] != "torch.Size([5, 3])"
    with whynan.trace() as session:
        labelled = torch.zeros(1).log()  # While it lives, the tracer looks more closely.
        assert guards() == plain
        del labelled
    assert not session.notes


def test_a_training_step_that_is_exported_in_a_watched_loop_is_unchanged():
    model = nn.Linear(2, 1)

    def step(x):
        model(x).sum().backward()

    def export(x):
        model.zero_grad()
        return make_fx(step)(x).code

    for x in whynan.watch([torch.ones(2)], model, torch.optim.SGD(model.parameters())):
        watched = export(x)
    assert watched == export(x)


def test_the_programs_own_mode_stays_on_during_an_export():
    def count():
        with FlopCounterMode(display=False) as counter:
            make_fx(lambda t: t @ t)(torch.ones(4, 4))
        return counter.get_total_flops()

    with whynan.trace():
        traced = count()
    assert traced == count() > 0
