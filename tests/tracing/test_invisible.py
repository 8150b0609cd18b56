"""Each way in which a dispatch mode can damage a program, and does not here."""

import copy
import math
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from traced_runs import assert_unchanged, diagnose, leaf, remarks

import whynan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def complex_matrix():
    return torch.randn(4, 3, dtype=torch.complex64)


def sign_gradient():
    x = leaf(1.0, -2.0)
    return torch.autograd.grad(x.sgn().sum() + x.sum(), x)


LAZY_TENSORS = {
    "pinv": lambda: torch.linalg.pinv(complex_matrix()),
    "lstsq": lambda: torch.linalg.lstsq(complex_matrix(), complex_matrix(), driver="gels").solution,
    "hfft": lambda: torch.inference_mode()(torch.fft.hfft2)(complex_matrix()),
    "vecdot": lambda: torch.inference_mode()(torch.linalg.vecdot)(complex_matrix(), complex_matrix()),
    "negative view": lambda: complex_matrix().conj().imag * 2 + 1,
    "sgn backward": sign_gradient,
    "jvp": lambda: torch.func.jvp(lambda x: x * torch.ones(2) + 1, (torch.ones(2),), (torch.ones(2),)),
}


@pytest.mark.parametrize("name", LAZY_TENSORS)
def test_conjugate_negative_and_zero_tensors_keep_their_values(name):
    assert_unchanged(LAZY_TENSORS[name])


UNUSUAL_TENSORS = {
    "coo": lambda: (torch.eye(3).to_sparse() * 2).to_dense(),
    "csr": lambda: (torch.eye(3).to_sparse_csr() * 2).to_dense(),
    "nested": lambda: (torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]) * 2).unbind(),
    "jagged": lambda: (torch.nested.nested_tensor([torch.ones(2, 1)], layout=torch.jagged) * 2).values(),
    "quantized": lambda: torch.quantize_per_tensor(torch.randn(3), 0.1, 0, torch.qint8).relu().dequantize(),
    "meta": lambda: (torch.ones(2, device="meta") / 0).numel(),
    "float8": lambda: torch.tensor([1.0, 400.0]).to(torch.float8_e4m3fn).float(),
    "empty": lambda: torch.ones(0, 3) * 2,
    "float16 whose sum overflows": lambda: torch.full((100,), 6e4).half().clone(),
    "mkldnn": lambda: (
        torch.ones(2).to_mkldnn().relu().to_dense() if torch.backends.mkldnn.is_available() else 0
    ),
}


@pytest.mark.parametrize("name", UNUSUAL_TENSORS)
def test_unusual_tensors_pass(name):
    assert_unchanged(UNUSUAL_TENSORS[name])


def test_fake_tensors_pass():
    def program():
        with torch._subclasses.FakeTensorMode():
            return (torch.zeros(2, 3).log() @ torch.ones(3)).numel()

    assert_unchanged(program)


def test_a_freed_storage_is_not_read():
    def program():
        weight = torch.zeros(1000)
        scaled = weight * 2
        weight.untyped_storage().resize_(0)
        whynan.check(scaled.log())  # origin

    assert diagnose(program).cause == "divide-by-zero"


def test_foreach_writes_still_trip_the_version_check():
    def program():
        y = leaf(1.0).exp()
        with torch.no_grad():
            torch._foreach_add_([y], 1)  # origin
        y.sum().backward()

    assert diagnose(program).cause == "inplace"


def test_tensors_can_be_swapped():
    def program():
        left, right = torch.zeros(2).log(), nn.Linear(2, 2)(torch.ones(2)).detach() * 2
        torch.utils.swap_tensors(left, right)
        return left, right

    assert_unchanged(program)


def test_a_gradient_is_still_stolen_and_not_copied():
    weight, addresses = leaf(1.0, 2.0), []
    weight.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    remarks(lambda: (weight * 3).sum().backward())
    assert addresses == [weight.grad.data_ptr()]


def test_the_encoder_keeps_its_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad(), whynan.trace(), torch.profiler.profile() as profile:
        layer(torch.randn(2, 3, 8))
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda *a, **k: torch.optim.SGD(*a, momentum=0.9, **k)])
def test_training_is_bit_identical(make, options):
    def program():
        layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 1)
        model = nn.Sequential(*layers)
        optimizer = make(model.parameters(), lr=0.01, **options)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(5, 2, 6)).square().mean().backward()
            optimizer.step()
        return model.state_dict(), optimizer.state_dict()["state"]

    assert_unchanged(program)


def test_following_bad_values_draws_no_random_numbers():
    def program():
        x = torch.cat([torch.zeros(3).log(), torch.zeros(3) / 0])
        return nn.functional.dropout(x), nn.functional.rrelu(x, training=True), torch.rand(2)

    assert_unchanged(program)


def test_traced_models_and_tensors_can_be_copied_and_pickled():
    def program():
        model = nn.Linear(2, 2)
        output = model(torch.ones(2)).masked_fill(torch.tensor([True, False]), -math.inf)
        return pickle.loads(pickle.dumps((copy.deepcopy(model).state_dict(), output.detach())))

    assert_unchanged(program)


def test_errors_and_warnings_of_ops_are_unchanged(capfd):
    with whynan.trace(), warnings.catch_warnings(record=True, action="always") as caught:
        with pytest.raises(IndexError):
            torch.ones(2)[torch.tensor([5])]
        with pytest.raises(whynan.NonFiniteError):
            leaf(1.0).std().backward()
    assert ["degrees of freedom" in str(warning.message) for warning in caught] == [True]
    assert capfd.readouterr().err == ""


def test_a_finding_in_scripted_code_is_still_a_non_finite_error():
    scripted = torch.jit.CompilationUnit("def f(x):\n    return torch.log(x - 1)\n").f
    assert diagnose(lambda: scripted(leaf(0.0)).sum().backward()).cause == "domain"  # origin


def test_another_mode_can_be_entered_and_left_around_the_trace():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as outer, whynan.trace(), FlopCounterMode(display=False) as inner:
        torch.ones(2, 3) @ torch.ones(3, 4)
    assert outer.get_total_flops() == inner.get_total_flops() == 48


def test_compiled_code_shows_its_lines_and_is_compiled_again_afterwards():
    graphs = []

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def function(x):
        return (x - 1).sqrt()  # origin

    diagnose(lambda: whynan.check(function(torch.zeros(2))))
    assert graphs == []
    function(torch.ones(2))
    assert len(graphs) == 1


def test_higher_order_ops_work():
    def program():
        x = torch.randn(1, 1, 4, 16)
        with torch.no_grad():
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), flex_attention(x, x, x)

    assert_unchanged(program)


def test_a_module_may_have_an_attribute_named_buffers():
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.buffers = []

        def forward(self, x):
            return x.log().clamp(min=-5)

    assert_unchanged(lambda: Agent()(torch.zeros(2)))
