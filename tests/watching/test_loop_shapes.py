"""The many shapes of a training loop."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from watched_runs import assert_identical, batches, line_of, loss_of, make, state_of, step_of

import whynan


def accumulating(model, optimizer, every=4):
    def step(numbered):
        index, batch = numbered
        (loss_of(model, batch) / every).backward()
        if index % every == every - 1:
            optimizer.step()
            optimizer.zero_grad()

    return step


@pytest.mark.parametrize("bad", [1, 8, 9, 11, 13])
def test_accumulation_replays_the_steps_batches(run, bad):
    model, optimizer = make()
    with pytest.raises(whynan.NonFiniteError) as caught:
        run(accumulating(model, optimizer), list(enumerate(batches(16, [bad]))), model, optimizer)
    assert (caught.value.finding.origin.op, caught.value.finding.step) == ("log", bad // 4)


def test_gradients_still_accumulating_when_the_loop_ends_are_checked():
    model, optimizer = make()
    with pytest.raises(whynan.NonFiniteError, match="log"):
        for numbered in whynan.watch(list(enumerate(batches(14, [13]))), model, optimizer):
            accumulating(model, optimizer)(numbered)


def test_accumulation_by_enumerate_and_a_skip_drops_the_whole_step():
    def train(data):
        model, optimizer = make()
        model.body[2].p = 0
        for numbered in enumerate(whynan.watch(data, model, optimizer, on_failure="skip")):
            accumulating(model, optimizer)(numbered)
        return state_of(model, optimizer)

    data = batches(12, bad=[5])
    assert_identical(train(data), train(data[:4] + data[8:]))


class CountingSyncs(TorchDispatchMode):
    """Counts the ways in which a value can leave the device."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default)
        return func(*args, **(kwargs or {}))


def test_there_is_one_sync_for_each_optimizer_step(monkeypatch):
    model, optimizer = make(torch.optim.SGD)
    step = whynan.guard(model, optimizer)(accumulating(model, optimizer))
    data = list(enumerate(batches(88)))
    for numbered in data[:8]:
        step(numbered)
    syncs, tolist = CountingSyncs(), torch.Tensor.tolist

    def counted(tensor):
        syncs.count += 1
        return tolist(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", counted)
    with syncs:
        for numbered in data[8:]:
            step(numbered)
    assert syncs.count == 20


def test_a_loop_that_skips_bad_steps_itself_is_still_told_why(run):
    model, optimizer = make()

    def step(batch):
        loss_of(model, batch).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
        optimizer.zero_grad()

    with pytest.raises(whynan.NonFiniteError, match="log"):
        run(step, batches(5, bad=[2]), model, optimizer)


def test_a_loop_that_never_differentiates_a_bad_loss_is_left_alone(run):
    model, optimizer = make()

    def step(batch):
        if (loss := loss_of(model, batch)).isfinite():
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    result = run(step, batches(5, bad=[2]), model, optimizer)
    assert (result.findings, result.history.steps) == ([], 4)


def test_a_replay_does_not_step_the_scheduler_again(run):
    model, optimizer = make()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def step(batch):
        step_of(model, optimizer)(batch)
        scheduler.step()

    run(step, batches(6, bad=[0, 3]), model, optimizer, on_failure="skip")
    assert scheduler.last_epoch == 6


def test_the_step_still_sees_its_gradients_after_a_veto(run):
    model, optimizer = make()
    finite = []

    def step(batch):
        step_of(model, optimizer)(batch)
        finite.append(bool(model.body[0].weight.grad.isfinite().all()))

    run(step, batches(3, bad=[1]), model, optimizer, on_failure="skip")
    assert finite == [True, False, True]


@pytest.mark.parametrize("failing", [0, 1])
def test_with_two_optimizers_the_failed_update_and_those_after_it_are_vetoed(run, failing):
    pairs = [make(), make()]

    def step(batch):
        for index, pair in enumerate(pairs):
            step_of(*pair)(batch if index == failing else (batch[0], batch[1].abs()))

    with pytest.raises(whynan.NonFiniteError, match="log"):
        run(step, batches(4, bad=[2]), [model for model, _ in pairs], *(optimizer for _, optimizer in pairs))
    steps = [int(next(iter(optimizer.state.values()))["step"]) for _, optimizer in pairs]
    assert steps == [2 + failing, 2]


def test_a_closure_is_checked_after_it_runs(run):
    def train(data):
        model, optimizer = make()

        def step(batch):
            def closure():
                optimizer.zero_grad()
                (loss := loss_of(model, batch)).backward()
                return loss

            optimizer.step(closure)

        try:
            run(step, data, model, optimizer)
        except whynan.NonFiniteError as error:
            assert error.finding.origin.op == "log"
        return state_of(model, optimizer)

    assert_identical(train(batches(5, bad=[2])), train(batches(2)))


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_that_fails_after_moving_the_weights_is_rolled_back(run, search):
    weight = nn.Parameter(torch.tensor([3.0]))
    optimizer = torch.optim.LBFGS([weight], lr=5, line_search_fn=search)

    def closure():
        optimizer.zero_grad()
        (loss := weight.log().sum()).backward()
        return loss

    with pytest.raises(whynan.NonFiniteError) as caught:
        run(lambda _: optimizer.step(closure=closure), range(2), None, optimizer)
    assert caught.value.finding.origin.op == "log"
    assert weight.item() == 3 and not optimizer.state


def scaled(model, optimizer, scaler, loss=loss_of):
    def step(batch):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            value = loss(model, batch)
        scaler.scale(value).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    return step


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_ordinary_skips_are_no_failure(run, fused):
    def train(run):
        model, optimizer = make(fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        result = run(scaled(model, optimizer, scaler), batches(15), model, optimizer)
        return result, scaler.get_scale(), state_of(model, optimizer)

    _, plain_scale, expected = train(lambda step, data, *_: [step(batch) for batch in data])
    result, scale, state = train(run)
    assert scale == plain_scale < 2**20 and (result.findings, result.skipped) == ([], 0)
    assert result.history.steps == 15 - 22 + torch.tensor(scale).log2()
    assert_identical(state, expected)


def test_a_collapsing_scale_is_explained(run):
    model, optimizer = make()
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    step = scaled(model, optimizer, scaler, lambda model, batch: (model(*batch) * 0).sqrt().sum())
    with pytest.raises(whynan.NonFiniteError, match="scale collapsed") as caught:
        run(step, batches(20), model, optimizer, on_failure="skip")
    assert caught.value.finding.origin.op == "sqrt"


def test_a_bad_loss_under_a_scaler_is_a_failure_and_the_replay_leaves_the_scaler_alone(run):
    model, optimizer = make()
    scaler = torch.amp.GradScaler("cpu", init_scale=16.0)
    result = run(scaled(model, optimizer, scaler), batches(5, bad=[2]), model, optimizer, on_failure="skip")
    assert (result.skipped, result.history.steps, scaler.get_scale()) == (1, 4, 8.0)


def test_checkpointing_and_sparse_gradients(run):
    table = nn.Embedding(5, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())

    def step(shift):
        optimizer.zero_grad()
        checkpoint(
            lambda x: (x * shift).abs().sqrt(), table(torch.arange(3)), use_reentrant=True
        ).sum().backward()
        optimizer.step()

    with pytest.raises(whynan.NonFiniteError) as caught:
        run(step, [1.0, 2.0, 0.0], table, optimizer)
    assert (caught.value.finding.origin.op, caught.value.finding.step) == ("sqrt", 2)


# watch alone


def test_watch_has_a_length_and_works_with_tqdm_in_either_order():
    tqdm = pytest.importorskip("tqdm").tqdm
    model, optimizer = make()
    data = batches(4, bad=[2])
    for loop in (tqdm(whynan.watch(data, model, optimizer)), whynan.watch(tqdm(data), model, optimizer)):
        assert len(loop) == 4
        with pytest.raises(whynan.NonFiniteError, match="log"):
            for batch in loop:
                step_of(model, optimizer)(batch)
    assert len(list(whynan.watch(iter(data), model, optimizer))) == 4


def test_steps_are_counted_over_epochs_whether_or_not_the_watch_is_new():
    model, optimizer = make()
    reused = whynan.watch(batches(3), model, optimizer)
    with pytest.raises(whynan.NonFiniteError) as caught:
        for epoch in (reused, reused, whynan.watch(batches(3, bad=[1]), model, optimizer)):
            for batch in epoch:
                step_of(model, optimizer)(batch)
    assert caught.value.finding.step == reused.history.steps == 7


def test_skipping_never_yields_an_extra_batch():
    model, optimizer = make()
    data, seen = batches(5, bad=[1, 4]), []
    for batch in whynan.watch(data, model, optimizer, on_failure="skip"):
        seen.append(batch)
        step_of(model, optimizer)(batch)
    assert list(map(id, seen)) == list(map(id, data))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fault", ["in the batch", "in the step"])
def test_a_data_loaders_guilty_sample_is_named_by_its_index(workers, fault):
    model, optimizer = make()
    x, shift = torch.randn(60, 4), torch.ones(60)
    shift[41] = torch.nan if fault == "in the batch" else -1
    loader = DataLoader(TensorDataset(x, shift), 6, shuffle=True, num_workers=workers)
    with pytest.raises(whynan.NonFiniteError) as caught:
        for batch in whynan.watch(loader, model, optimizer):
            step_of(model, optimizer)(batch)
    assert caught.value.finding.samples.indices == ("41",)


def test_weights_spoiled_by_the_last_update_are_found_when_the_loop_ends():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    with pytest.raises(whynan.NonFiniteError, match="a positive eps"):
        for x in whynan.watch([torch.zeros(1, 2)], model, optimizer):
            model(x).sum().backward()
            optimizer.step()


def test_break_in_a_healthy_run_is_silent(capfd):
    model, optimizer = make()
    for batch in whynan.watch(batches(5), model, optimizer):
        step_of(model, optimizer)(batch)
        break
    assert not optimizer._optimizer_step_pre_hooks and capfd.readouterr().err == ""


def test_break_in_the_failed_step_prints_what_was_seen(capfd):
    model, optimizer = make()
    for batch in whynan.watch(batches(5, bad=[1]), model, optimizer):
        if step_of(model, optimizer)(batch).isnan():
            break
    assert "could not be replayed" in capfd.readouterr().err
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_as_a_context_manager_break_in_the_failed_step_raises():
    model, optimizer = make()
    with (
        pytest.raises(whynan.NonFiniteError, match="the loss is NaN") as caught,
        whynan.watch(batches(5, bad=[1]), model, optimizer) as watched,
    ):
        for batch in watched:
            if step_of(model, optimizer)(batch).isnan():
                break
    assert (caught.value.finding.origin, caught.value.finding.step) == (None, 1)


def test_as_a_context_manager_it_says_what_it_saw_and_keeps_the_users_exception(capfd):
    model, optimizer = make()
    data = batches(3)
    data[1][0][3, 0] = torch.nan
    with (
        pytest.raises(RuntimeError, match="between 0 and 1"),
        whynan.watch(data, model, optimizer) as watched,
    ):
        for batch in watched:
            F.binary_cross_entropy(model(*batch).sigmoid(), torch.ones(6)).backward()
            optimizer.step()
    assert "batch[0] already held NaN, in row 3" in capfd.readouterr().err
    with pytest.raises(KeyError), whynan.watch(data[1:], model, optimizer) as watched:
        for _ in watched:
            raise KeyError("unrelated")
    assert capfd.readouterr().err == ""


def test_as_a_context_manager_it_points_to_guard_for_an_in_place_error(capfd):
    model, optimizer = make()
    with pytest.raises(RuntimeError, match="inplace"), whynan.watch(batches(1), model, optimizer) as watched:
        for batch in watched:
            model(*batch).exp().add_(1).sum().backward()
    assert "@whynan.guard" in capfd.readouterr().err


def test_a_divergence_is_diagnosed_even_if_the_loop_breaks(capfd):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=3)
    for _ in (watched := whynan.watch(range(500), model, optimizer)):
        if not step_of(model, optimizer)([torch.randn(64, 4)]).isfinite():
            break
    assert [(finding.cause, finding.origin) for finding in watched.findings] == [("divergence", None)]
    assert "No line is named" in capfd.readouterr().err


def test_a_skip_names_a_bad_batch_without_a_replay(capfd):
    model, optimizer = make()
    data = batches(3)
    data[1][0][3, 0] = torch.nan
    for batch in whynan.watch(data, model, optimizer, on_failure="skip"):
        step_of(model, optimizer)(batch)
    assert "batch[0] already held NaN, in row 3" in capfd.readouterr().err


def test_an_iterator_that_outlives_its_loop_leaves_no_tracer_and_yields_to_the_next_watch():
    model, optimizer = make()
    abandoned = iter(whynan.watch(batches(5), model, optimizer))
    for batch in itertools.islice(abandoned, 2):
        step_of(model, optimizer)(batch)
    kept = enumerate(whynan.watch(batches(5, bad=[1]), model, optimizer))
    with pytest.raises(whynan.NonFiniteError) as caught:
        for _, batch in kept:
            step_of(model, optimizer)(batch)
    assert caught.value.finding.step == 3
    assert not optimizer._optimizer_step_pre_hooks and not torch._C._len_torch_dispatch_stack()


def test_a_guard_inside_a_watch_leaves_the_step_to_it():
    model, optimizer = make()
    step = whynan.guard(model, optimizer)(step_of(model, optimizer))
    with pytest.raises(whynan.NonFiniteError) as caught:
        for batch in whynan.watch(batches(5, bad=[3]), model, optimizer):
            step(batch)
    assert (caught.value.finding.origin.op, step.history.steps) == ("log", 3)


# guard alone


def test_guard_explains_each_origin_once_and_returns_the_steps_result(capfd):
    model, optimizer = make()

    @whynan.guard(model, optimizer, on_failure="skip")
    def step(batch, *, divisor=1.0):
        """One step."""
        return step_of(model, optimizer)((batch[0] / divisor, batch[1]))

    losses = [step(batch) for batch in batches(5, bad=[1, 3])] + [step(batches(1)[0], divisor=0.0)]
    assert [bool(loss.isnan()) for loss in losses] == [False, True, False, True, False, True]
    assert [finding.origin.op for finding in step.findings] == ["log", "div"] and step.skipped == 3
    assert capfd.readouterr().err.count("[domain]") == 1
    assert (step.__name__, step.__doc__) == ("step", "One step.")


def test_a_guards_replay_does_not_disturb_the_random_numbers_that_follow():
    def train(decorate):
        model, optimizer = make()
        step = decorate(model, optimizer)(lambda batch: (step_of(model, optimizer)(batch), torch.rand(9)))
        step(batches(1, bad=[0])[0])
        return torch.rand(3)

    assert_identical(
        train(lambda *parts: whynan.guard(*parts, on_failure="skip")), train(lambda *_: lambda f: f)
    )


def test_guard_names_a_bad_argument_and_works_on_a_method():
    model, optimizer = make()

    class Trainer:
        @whynan.guard(model, optimizer)
        def step(self, images, shift):
            step_of(model, optimizer)((images, shift))

    with pytest.raises(whynan.NonFiniteError, match="images already held NaN"):
        Trainer().step(torch.full((6, 4), torch.nan), shift=torch.ones(6))


def test_a_guard_around_the_backward_pass_alone_still_protects_the_update():
    model, optimizer = make()
    backward = whynan.guard(model, optimizer, on_failure="skip")(
        lambda batch: loss_of(model, batch).backward()
    )
    for batch in batches(4, bad=[2]):
        optimizer.zero_grad()
        backward(batch)
        optimizer.step()
    assert backward.skipped == 1 and all(parameter.isfinite().all() for parameter in model.parameters())


def test_guard_replays_an_exception_that_bad_values_provoked():
    model, optimizer = make()

    @whynan.guard(model, optimizer)
    def step(batch):
        F.binary_cross_entropy(model(*batch).sigmoid(), torch.ones(6)).backward()
        optimizer.step()

    with pytest.raises(whynan.NonFiniteError) as caught:
        step(batches(1, bad=[0])[0])
    assert caught.value.finding.origin.op == "log" and "between 0 and 1" in str(caught.value.__cause__)


def test_guard_explains_an_update_that_overwrote_a_saved_weight():
    model, optimizer = make()

    @whynan.guard(model, optimizer)
    def step(batch):
        loss = loss_of(model, batch)
        loss.backward(retain_graph=True)
        optimizer.step()
        loss.backward()

    with pytest.raises(whynan.NonFiniteError) as caught:
        step(batches(1)[0])
    assert (caught.value.finding.cause, line_of(caught.value.finding.origin)) == (
        "inplace",
        "optimizer.step()",
    )
    assert int(next(iter(optimizer.state.values()))["step"]) == 1


@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt()])
def test_guard_passes_on_an_unrelated_exception_and_leaves_the_gradients_alone(error, capfd):
    def train(decorate):
        model, optimizer = make()

        @decorate(model, optimizer)
        def step(batch):
            loss_of(model, batch).backward()
            raise error

        for batch in batches(2):
            with pytest.raises(type(error)) as caught:
                step(batch)
            assert caught.value is error
        return model.state_dict(), [parameter.grad for parameter in model.parameters()]

    assert_identical(
        train(lambda *parts: whynan.guard(*parts, on_failure="skip")), train(lambda *_: lambda f: f)
    )
    assert capfd.readouterr().err == ""


def test_a_run_of_skips_stops_though_another_optimizer_keeps_updating(run):
    sound, unsound = torch.ones(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    optimizers = [torch.optim.SGD([sound]), torch.optim.SGD([unsound])]

    def step(_):
        for weight, optimizer in zip((sound, unsound), optimizers, strict=True):
            optimizer.zero_grad()
            weight.sqrt().backward()
            optimizer.step()

    with pytest.raises(whynan.NonFiniteError, match="3 steps in a row"):
        run(step, range(8), None, *optimizers, on_failure="skip", max_skips=3)


def test_a_step_that_updates_several_times_is_replayed_as_far_as_the_failed_update(run):
    model, optimizer = make()
    update = step_of(model, optimizer)
    with pytest.raises(whynan.NonFiniteError, match="already gone ahead") as caught:
        run(lambda rollout: list(map(update, rollout)), [batches(4), batches(4, bad=[2])], model, optimizer)
    assert (caught.value.finding.origin.op, caught.value.finding.step) == ("log", 6)


class Unusual(torch.optim.SGD):
    """Takes the model, or a closure that it also calls for the loss alone, as a line search does."""

    def step(self, given):
        if isinstance(given, nn.Module):
            nn.utils.clip_grad_norm_(given.parameters(), 1.0)
        else:
            given(backward=False)
            given()
        super().step()


@pytest.mark.parametrize("takes_the_model", [False, True])
def test_an_optimizer_may_take_the_model_or_give_its_closure_arguments(run, takes_the_model):
    def stepping(model, optimizer):
        def step(batch):
            def closure(backward=True):
                loss = loss_of(model, batch)
                if backward:
                    optimizer.zero_grad()
                    loss.backward()
                return loss

            if takes_the_model:
                closure()
            optimizer.step(model if takes_the_model else closure)

        return step

    plain = make(Unusual)
    for batch in batches(2):
        stepping(*plain)(batch)
    watched = make(Unusual)
    with pytest.raises(whynan.NonFiniteError) as raised:
        run(stepping(*watched), batches(3, bad=[2]), *watched)
    assert (raised.value.finding.origin.op, raised.value.finding.step) == ("log", 2)
    assert_identical(state_of(*watched), state_of(*plain))


def test_an_object_with_a_finalizer_is_not_closed_by_a_copy(run):
    closed = []

    class Environment:
        def __init__(self):
            self.batch = batches(1)[0]

        def __del__(self):
            closed.append(True)

    model, optimizer = make()
    environment = Environment()
    run(lambda each: step_of(model, optimizer)(each.batch), [environment] * 3, model, optimizer)
    assert closed == []
