import copy
import functools
import gc
import itertools
import json
import math
import pickle
import warnings
import weakref

import pytest
import torch
from recorded_runs import HAS_ACTIVATIONS, Regressor, recorded_run, update
from torch import nn
from torch.utils.checkpoint import checkpoint

import whynan
from whynan.results import codec
from whynan.results.history import MAX_LAYERS, MAX_OPTIMIZERS, MAX_POINTS, History

with_activations = pytest.mark.skipif(not HAS_ACTIVATIONS, reason="this torch hides saved tensors' hooks")


def set_up(model=None):
    """A model, its optimizer, and a guarded function that makes one update from a loss."""
    torch.manual_seed(0)
    model = Regressor() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return model, optimizer, whynan.guard(model, optimizer)(functools.partial(update, optimizer))


def first(history, quantity, layer):
    return next(series.values[0] for series in history.by_layer(quantity) if series.layer == layer)


def norm(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).norm().item()


def test_magnitudes_are_those_of_the_step():
    model, _, step = set_up()
    before = copy.deepcopy(model)
    loss = model(torch.randn(4, 8)).square().mean()
    step(loss)
    gradient = norm(p.grad for p in model.last.parameters())
    step(model(torch.randn(4, 8)).mean())
    history = step.history
    assert history.whole("loss").values[0] == pytest.approx(loss.item(), rel=1e-5)
    assert history.whole("lr").values == (0.01, 0.01)
    assert first(history, "gradient", "last") == pytest.approx(gradient, rel=1e-5)
    assert first(history, "weight", "body") == pytest.approx(norm(before.body.parameters()), rel=1e-5)
    assert first(history, "update", "last") == pytest.approx(0.01 * gradient, rel=1e-3)
    assert codec.decode(History, json.loads(json.dumps(codec.encode(history))), "history") == history


def test_a_large_update_is_estimated_from_a_few_elements():
    model, optimizer, step = set_up(nn.Sequential(nn.Linear(256, 256, bias=False)))
    for _ in range(2):
        optimizer.zero_grad()
        step(model(torch.randn(64, 256)).square().mean())
    history = step.history
    assert first(history, "update", "0") == pytest.approx(0.01 * first(history, "gradient", "0"), rel=0.25)


@with_activations
def test_activations_and_the_input_are_read_from_the_graph():
    model, _, step = set_up(nn.Sequential(nn.Conv1d(2, 3, 3), nn.ReLU(True), nn.Linear(3, 2)))
    x = torch.randn(4, 2, 5)
    hidden, output = model[:2](x).abs().max().item(), model(x).abs().max().item()
    step(model(x).square().mean())
    history = step.history
    assert first(history, "activation", "0") == pytest.approx(hidden, rel=1e-5)
    assert first(history, "activation", "2") == pytest.approx(output, rel=1e-5)
    assert history.whole("input").values[0] == pytest.approx(x.abs().max().item(), rel=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_not_rerun_for_the_recorder(reentrant):
    model, _, step = set_up(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()))
    x = torch.randn(4, 8, requires_grad=True)
    step(checkpoint(model, x, use_reentrant=reentrant).square().mean())
    assert model[1].num_batches_tracked == 2


def test_results_and_random_state_are_those_of_a_plain_run():
    def train(recorded):
        torch.manual_seed(0)
        model, optimizer, step = set_up(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
        for _ in range(10):
            optimizer.zero_grad()
            loss = model.train()(torch.randn(2, 3, 8)).square().mean()
            if recorded:
                step(loss)
            else:
                loss.backward()
                optimizer.step()
        with torch.no_grad():
            fast = model.eval()(torch.randn(2, 3, 8))
        return [*pickle.loads(pickle.dumps(model.state_dict())).values(), fast, torch.get_rng_state()]

    assert all(map(torch.equal, train(recorded=True), train(recorded=False)))


def test_compiled_code_is_compiled_once_and_keeps_its_names():
    compilations = []
    compiled = torch.compile(Regressor(), backend=lambda graph, _: compilations.append(1) or graph)
    model, _, step = set_up(compiled)
    model(torch.randn(4, 8))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(20):
            step(model(torch.randn(4, 8)).square().mean())
    assert compilations == [1]
    assert [series.layer for series in step.history.by_layer("gradient")] == ["body", "last"]


def test_a_step_reads_from_the_device_once():
    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("item", "tolist", "__bool__", "__float__", "cpu", "numpy")
            return function(*args, **(kwargs or {}))

    model, _, step = set_up()
    step(model(torch.randn(4, 8)).square().mean())  # The first step scans the weights too.
    with Reads() as reads:
        for _ in range(20):
            step(model(torch.randn(4, 8)).square().mean())
    assert reads.count == 20


def test_the_history_keeps_nothing_alive():
    model, x = Regressor(), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters())
    with whynan.trace() as trace:
        update(optimizer, model(x).square().mean())
    held = [weakref.ref(each) for each in (model, optimizer, model.body.weight, x.untyped_storage())]
    del model, optimizer, x
    gc.collect()
    assert [each() for each in held] == [None] * 4
    assert trace.history.steps == 1


def test_a_long_run_keeps_its_start_its_end_and_a_bounded_middle():
    history = recorded_run(lr=0.001, steps=1500)
    steps = history.whole("loss").steps
    assert history.steps == 1500
    assert len(steps) <= MAX_POINTS
    assert steps[:4] == (0, 1, 2, 3)
    assert steps[-24:] == tuple(range(1476, 1500))
    assert max(after - before for before, after in itertools.pairwise(steps)) <= 32


def test_sampling_is_sparse_in_health_and_dense_in_growth():
    history = recorded_run(lr=0.001, steps=200, schedule=lambda step: 0.001 if step < 100 else 2.0)
    sampled = history.whole("weight").steps
    assert sum(step < 100 for step in sampled) < 20
    assert set(range(103, history.steps)) <= set(sampled)


@pytest.mark.parametrize(
    ("gradient", "finite"),
    [
        (torch.full((9,), 3e38), True),
        (torch.full((9,), 6e4, dtype=torch.float16), True),
        (torch.full((9,), 1.7e308, dtype=torch.float64), True),
        (torch.full((9,), 3e30 + 3e30j), True),
        (torch.zeros(0), True),
        (torch.tensor([0.0, 3e38]).to_sparse(), True),
        (torch.tensor([0.0, math.nan]).to_sparse(), False),
        (torch.tensor([1.0, -math.inf]), False),
        (torch.tensor([1.0, math.nan], dtype=torch.bfloat16), False),
    ],
)
def test_a_large_gradient_is_told_from_one_that_is_not_finite(gradient, finite):
    parameter = nn.Parameter(torch.zeros(gradient.shape, dtype=gradient.dtype))
    optimizer = torch.optim.SGD([parameter], lr=0)

    @whynan.guard(None, optimizer, on_failure="skip")
    def step():
        parameter.grad = gradient
        optimizer.step()

    step()
    assert (step.history.steps, step.skipped) == ((1, 0) if finite else (0, 1))


def test_the_loss_is_the_mean_over_passes_without_the_scale():
    weight, scaler = nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer = torch.optim.SGD([weight], lr=0)

    @whynan.guard(None, optimizer)
    def step(values):
        for value in values:
            scaler.scale(loss := weight * value).backward()
            loss += 1
        scaler.step(optimizer)
        scaler.update()

    step([2.0, 4.0])
    step([5.0] * 600)
    assert step.history.whole("loss").values == pytest.approx((3.0, 5.0))
    with pytest.raises(whynan.NonFiniteError) as caught:
        step([math.nan] + [1.0] * 600)
    assert caught.value.finding.symptom.kind == "loss"


def test_a_skipped_step_leaves_no_mark():
    model, optimizer, _ = set_up()
    for x in (watched := whynan.watch([math.nan, 1.0], model, optimizer, on_failure="skip")):
        update(optimizer, model(torch.full((1, 8), x)).sum())
    assert watched.history.steps == 1
    assert all(math.isfinite(value) for series in watched.history.series for value in series.values)


def by_data(model, optimizer):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize(
    ("reset", "stale"),
    [
        (lambda model, optimizer: optimizer.zero_grad(), ()),
        (lambda model, optimizer: optimizer.zero_grad(set_to_none=False), ()),
        (by_data, ()),
        (lambda model, optimizer: model.body.zero_grad(), ("last",)),
        (lambda model, optimizer: None, ("body", "last")),
    ],
)
def test_gradients_never_reset_are_told_from_accumulation(reset, stale, passes):
    model, optimizer, _ = set_up()
    for _ in (watched := whynan.watch(range(5), model, optimizer)):
        reset(model, optimizer)
        for _ in range(passes):
            model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
    (record,) = watched.history.optimizers
    assert (record.never_reset, record.resets_checked) == (stale, 4)
    assert ".backward()" in record.backward.source


def test_an_adversary_whose_gradients_linger_through_the_other_pass_is_reset():
    maker, critic = nn.Linear(2, 8), Regressor()
    optimizers = [torch.optim.Adam(model.parameters()) for model in (maker, critic)]
    for _ in (watched := whynan.watch(range(40), [maker, critic], optimizers)):
        for sign, optimizer in zip((1, -1), optimizers, strict=True):
            optimizer.zero_grad()
            update(optimizer, sign * critic(maker(torch.randn(4, 2))).tanh().mean())
    history = watched.history
    assert [record.never_reset for record in history.optimizers] == [(), ()]
    assert history.whole("loss", 1).steps == tuple(range(1, 80, 2))
    assert [series.layer for series in history.by_layer("weight", 1)] == ["body", "last"]


def test_layers_are_named_without_being_given():
    encoder, decoder, temperature = Regressor(), nn.Linear(2, 2), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], lr=0.1)
    with whynan.trace() as trace:
        update(optimizer, decoder(encoder(torch.ones(1, 8))).sum())
        optimizer.add_param_group({"params": [temperature]})
        update(optimizer, temperature * decoder(encoder(torch.ones(1, 8))).sum())
    names = [series.layer for series in trace.history.by_layer("gradient")]
    assert names == ["Regressor.body", "Regressor.last", "Linear", "parameter 6"]


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: nn.Sequential(nn.Sequential(*(nn.Linear(2, 2) for _ in range(130)))), "0.0 to 0.2"),
        (
            lambda: nn.Sequential(*(nn.Sequential(*(nn.Linear(2, 2) for _ in range(7))) for _ in range(10))),
            "0",
        ),
    ],
)
def test_many_layers_are_grouped(build, name):
    model, _, step = set_up(build())
    step(model(torch.ones(1, 2)).sum())
    names = [series.layer for series in step.history.by_layer("weight")]
    assert 8 < len(names) <= MAX_LAYERS
    assert names[0] == name


def test_short_lived_optimizers_do_not_push_out_the_main_one():
    model, optimizer, _ = set_up()
    with whynan.trace() as trace:
        for lr in range(1, 13):
            noise = torch.zeros(1, 8, requires_grad=True)
            update(torch.optim.Adam([noise], lr=lr), model(noise).sum())
            update(optimizer, model(torch.ones(1, 8)).sum())
    history = trace.history
    kinds = [record.kind for record in history.optimizers]
    assert len(kinds) == MAX_OPTIMIZERS
    assert len(history.whole("loss", kinds.index("SGD")).steps) == 12


def test_the_history_goes_to_tensorboard(tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        history = recorded_run(lr=0.001, steps=20, writer=writer)
    events = EventAccumulator(str(tmp_path)).Reload()
    (_, update) = history.by_layer("update")
    sent = events.Scalars("whynan/update/last")
    assert tuple(event.step for event in sent) == update.steps
    assert [event.value for event in sent] == pytest.approx(update.values, rel=1e-5)
    assert events.Scalars("whynan/loss")[-1].step == 16


def test_a_writer_that_fails_is_dropped(capsys):
    def full_disk(scalars, step):
        raise OSError("no space left")

    history = recorded_run(lr=0.001, steps=5, writer=full_disk)
    assert len(history.whole("loss").steps) == 5
    assert capsys.readouterr().err.count("no space left") == 1


def test_a_fault_ends_the_history_but_not_the_checks(capsys, monkeypatch, faults_become_notes):
    monkeypatch.setattr("whynan.recording.tracks.layer_names", lambda *_: 1 / 0)
    model, optimizer, _ = set_up()
    for x in (watched := whynan.watch([1.0, math.nan, 1.0], model, optimizer, on_failure="skip")):
        update(optimizer, model(torch.full((1, 8), x)).sum())
    assert (watched.skipped, watched.history.steps, watched.history.series) == (1, 2, ())
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1
