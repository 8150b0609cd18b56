"""A user's program, written against whynan 0.1.0: python library.py PART, in an empty folder.

It uses every public name, option and result attribute of trace, check, guard and watch.
"""

import json
import pickle
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

import whynan
from whynan import Finding, NonFiniteError, check, guard, trace, watch

PLACE = "file function line end_line column end_column source"
FIX = "text edits trial caveat lr_divisor alternatives"
SERIES = "quantity layer optimizer steps values"
FINDING = (
    "headline explanation notes cause phase order step rank origin symptom elements samples "
    "float64_avoids related spread divergence fix layers capsule"
)


@contextmanager
def raises(kind=NonFiniteError):
    caught = SimpleNamespace()
    try:
        yield caught
    except kind as error:
        caught.error = error
    else:
        raise AssertionError(f"no {kind} was raised")


def has(record, names, entry=None):
    """Require these attributes of a result, and the same keys of its JSON entry."""
    for name in names.split():
        assert hasattr(record, name), name
        assert entry is None or name in entry, name


def mirrors(value, entry):
    """Require that the JSON entry and the attributes say the same, at every depth."""
    if isinstance(entry, dict):
        for key, part in entry.items():
            mirrors(getattr(value, key), part)
    elif isinstance(entry, list):
        assert isinstance(value, tuple)
        for item, part in zip(value, entry, strict=True):
            mirrors(item, part)
    else:
        assert value == entry or str(value) == entry, (value, entry)


def root_of_zero():
    area = torch.tensor([4.0, 0.0], requires_grad=True)
    side = area.sqrt()
    (1 - side).sum().backward()


class Training:
    """A model that takes the logarithm of its batch, so that a 0 in the batch fails the step."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def step(self, batch, log=torch.log):
        self.optimizer.zero_grad()
        loss = self.model(log(batch)).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss


def batches(*values):
    return [torch.full((2, 1), float(value)) for value in values]


class Writer:
    """The part of TensorBoard's SummaryWriter that whynan calls."""

    def __init__(self):
        self.tags = set()

    def add_scalar(self, tag, value, step):
        self.tags.add(tag)


def use_names():
    assert set(whynan.__all__) >= {"Finding", "NonFiniteError", "check", "guard", "trace", "watch"}
    assert isinstance(whynan.__version__, str)


def use_trace():
    with raises() as caught, trace() as session:
        root_of_zero()
    finding = caught.error.finding
    assert (finding.cause, finding.phase, finding.origin.op) == ("singular-gradient", "backward", "sqrt")
    assert finding.elements.result == "gradient -inf"
    assert session.findings == [finding] and session.notes == [] and session.history.steps == 0

    with raises(), trace(on_failure="raise", evidence_budget=0):
        root_of_zero()
    with torch.autograd.set_detect_anomaly(True), trace(on_failure="warn") as session:
        root_of_zero()
        root_of_zero()
    assert len(session.findings) == 1 and isinstance(session.notes[0], str)
    with raises(ValueError):
        trace(on_failure="skip")


def use_trace_options():
    import scoring

    for user_code, file in (((), "library.py"), (["scoring"], "scoring.py")):
        with raises() as caught, trace(user_code=user_code, capsule="capsules", evidence_budget=1 << 20):
            check(scoring.surprise(torch.zeros(1)))
        finding = caught.error.finding
        assert Path(finding.origin.file).name == file
        assert Path(finding.capsule, "repro.py").is_file()
        if not user_code:
            has(finding.origin.library, PLACE, finding.to_dict()["origin"]["library"])
            assert (finding.origin.library.function, finding.origin.library.line) == ("surprise", 2)

    writer, written = Writer(), {}
    for sink in (writer, lambda scalars, step: written.update({step: scalars})):
        with trace(writer=sink):
            Training().step(*batches(2))
    assert "whynan/loss" in writer.tags and "whynan/loss" in written[0]


def use_check():
    good, bad = torch.ones(1), torch.tensor([float("nan")])
    check(good, [good], {"key": good})
    for arguments in ([good, bad], [[good, bad]], [{"key": bad}]):
        with raises() as caught:
            check(*arguments)
        assert caught.error.finding.origin is None
    with raises() as caught, trace():
        check(torch.tensor([90.0]).exp())
    assert (caught.error.finding.cause, caught.error.finding.symptom.kind) == ("overflow", "check")


def use_error():
    with raises() as caught, trace():
        check((-torch.ones(1)).log() + (-torch.ones(1)).sqrt())
    error = caught.error
    assert isinstance(error, RuntimeError) and isinstance(error.finding, Finding)
    assert [finding.origin.op for finding in error.findings] == ["log", "sqrt"]
    assert error.finding is error.findings[0] and error.finding.headline in str(error)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.findings, str(copy)) == (NonFiniteError, error.findings, str(error))

    with raises() as caught, trace():
        torch.multinomial((-torch.ones(2)).sqrt(), 1)
    assert type(caught.error.__cause__) is RuntimeError
    assert caught.error.finding.symptom.kind == "exception"


def use_finding():
    class Head(torch.nn.Module):
        def forward(self, logits):
            probability = logits.softmax(dim=1)
            return probability.log()

    with raises() as caught, trace():
        model = torch.nn.Sequential(torch.nn.Identity(), Head())
        scale = torch.ones(1, requires_grad=True)
        dataset = torch.tensor([[0.0, 1.0], [1.0, 0.0], [0.5, 0.5], [90.0, -90.0]])
        for batch in torch.utils.data.DataLoader(dataset, batch_size=2, sampler=[0, 3]):
            score = model(batch) * scale
            score.mean().backward()
    finding = caught.error.finding
    entry = json.loads(json.dumps(finding.to_dict(), allow_nan=False))
    mirrors(finding, entry)
    has(finding, FINDING, entry)
    assert (finding.cause, finding.phase, finding.order, finding.step) == ("divide-by-zero", "forward", 1, 0)
    assert (finding.rank, finding.divergence, finding.capsule, finding.float64_avoids) == (None,) * 3 + (
        True,
    )
    assert finding.headline in str(finding) and finding.explanation and isinstance(finding.notes, tuple)
    with raises(AttributeError):
        finding.cause = None

    origin = finding.origin
    has(origin, f"{PLACE} op module library", entry["origin"])
    assert (origin.op, origin.module, origin.function, origin.library) == ("log", "1", "forward", None)
    assert Path(origin.file).read_text().splitlines()[origin.line - 1 : origin.end_line] == [origin.source]
    assert origin.source[origin.column : origin.end_column] == "probability.log()"

    has(finding.symptom, "kind text place", entry["symptom"])
    has(finding.symptom.place, PLACE, entry["symptom"]["place"])
    assert finding.symptom.kind == "loss"

    elements = finding.elements
    assert (elements.count, elements.shape, elements.index) == (1, (2, 2), (1, 1))
    assert (elements.dtype, elements.result, elements.grid) == ("float32", "-inf", ("..", ".#"))
    assert [(operand.name, operand.value) for operand in elements.operands] == [("probability", "0")]
    assert (finding.samples.count, finding.samples.rows, finding.samples.indices) == (1, (1,), ("3",))
    assert ("1", "Head") in [(layer.path, layer.kind) for layer in finding.layers]

    related, hop = finding.related[0], finding.spread[0]
    has(related, f"{PLACE} role text mechanism", entry["related"][0])
    assert (related.role, related.mechanism) == ("made-the-operand", "underflow")
    has(hop, f"{PLACE} op phase value repeats", entry["spread"][0])
    assert (hop.phase, hop.value, hop.repeats) == ("forward", "-inf", 1)

    has(finding.fix, FIX, entry["fix"])
    edit = finding.fix.edits[-1]
    has(edit, "file line end_line before text", entry["fix"]["edits"][-1])
    assert edit.file == origin.file and "log_softmax" in "".join(each.text for each in finding.fix.edits)

    with raises() as caught, trace():
        counts = torch.tensor([0.0, 2.0], requires_grad=True)
        (counts / counts - 0.5).sqrt().sum().backward()
    has(caught.error.finding.fix.alternatives[0], FIX)


def use_divergence_and_history():
    torch.manual_seed(0)
    with raises() as caught, trace() as session:
        hours = torch.linspace(0, 10, 8).unsqueeze(1)
        model = torch.nn.Sequential(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.1, weight_decay=0.001)
        for _ in range(40):
            optimizer.zero_grad()
            (model(hours) - 3 * hours).square().mean().backward()
            optimizer.step()
    finding, history = caught.error.finding, session.history
    mirrors(finding, finding.to_dict())
    divergence = finding.divergence
    has(divergence, "onset layer rate evidence ruled_out lr_divisor", finding.to_dict()["divergence"])
    assert finding.cause == "divergence" and divergence.onset < finding.step == history.steps
    assert divergence.rate > 1 and divergence.lr_divisor >= 10 and finding.fix.lr_divisor >= 10

    has(history.series[0], SERIES)
    assert {each.quantity for each in history.series} >= {"loss", "lr", "gradient", "update", "weight"}
    assert history.whole("loss").steps[:3] == (0, 1, 2)
    (record,) = history.optimizers
    assert (record.kind, record.momentum, record.weight_decay, record.initial_lr) == ("SGD", 0.1, 0.001, 0.1)
    assert record.resets_checked > 0 and (record.resets_missed, record.never_reset) == (0, ())
    for place in (record.created, record.stepped, record.backward):
        has(place, PLACE)
    has(history.alerts[0], "kind step text steps_left")
    assert history.alerts[0].kind == "divergence"

    with trace() as session:
        point = torch.ones(1, requires_grad=True)
        for _ in range(3):
            torch.autograd.grad(point.square().sum(), point)
    (loop,) = session.history.inner_loops
    assert (loop.step, loop.in_lbfgs, loop.losses.values) == (0, False, (1.0, 1.0, 1.0))
    has(loop.place, PLACE)
    has(loop.losses, SERIES)


def guarded(training, values, log=torch.log, **options):
    """Train under `guard`, and return the object that holds the results."""
    step = guard(training.model, training.optimizer, **options)(training.step)
    for batch in batches(*values):
        step(batch, log=log)
    return step


def watched(training, values, log=torch.log, **options):
    """Train under `watch`, and return the object that holds the results."""
    loop = watch(batches(*values), training.model, training.optimizer, **options)
    for batch in loop:
        training.step(batch, log=log)
    return loop


def shared_options(train):
    import scoring

    training = Training()
    with raises() as caught:
        train(training, [2, 0])
    assert (caught.error.finding.step, caught.error.finding.origin.op) == (1, "log")
    assert training.model.weight.isfinite().all()

    writer = Writer()
    results = train(Training(), [2, 0, 0, 3], on_failure="skip", writer=writer)
    assert results.skipped == 2 and "whynan/loss" in writer.tags
    assert results.history.whole("loss").steps[0] == 0
    assert [finding.origin.op for finding in results.findings] == (["log"] if train is guarded else [])
    with raises():
        train(Training(), [2, 0, 0], on_failure="skip", max_skips=1)

    training, written = Training(), []
    with raises() as caught:
        train(
            training,
            [0.5, 0],
            log=scoring.surprise,
            on_failure="raise",
            writer=lambda scalars, step: written.append(step),
            capsule=Path("capsules"),
            capsule_weights=True,
            user_code=["scoring"],
            evidence_budget=1 << 20,
        )
    assert Path(caught.error.finding.origin.file).name == "scoring.py" and written[0] == 0
    capsule = Path(caught.error.finding.capsule)
    assert load_file(capsule / "weights.safetensors")["weight"].equal(training.model.weight)
    step, tensors = json.loads((capsule / "step.json").read_text()), load_file(capsule / "step.safetensors")
    (first,) = step["passes"]
    assert (step["whynan_capsule"], step["step"], first["indices"]) == (1, 1, None)
    assert first["random"].keys() >= {"python", "numpy", "torch", "devices"}
    torch.set_rng_state(tensors[first["random"]["torch"]["tensor"]])
    batch = first["batch"]["batch"] if train is guarded else first["batch"]
    assert tensors[batch["tensor"]].equal(*batches(0))


def use_guard():
    shared_options(guarded)
    one, two = Training(), Training()

    def both(batch):
        return one.step(batch) + two.step(batch)

    for decorator in (
        guard([one.model, two.model], [one.optimizer, two.optimizer]),
        guard([one.model, two.model], one.optimizer, two.optimizer),
        guard(model=None, optimizer=[one.optimizer, two.optimizer]),
    ):
        assert decorator(both).__name__ == "both" and decorator(both)(*batches(2)).isfinite()
        with raises():
            decorator(both)(*batches(0))


def use_watch():
    shared_options(watched)
    one, two = Training(), Training()
    with raises(), watch(batches=batches(2, 0, 3), model=one.model, optimizer=one.optimizer) as loop:
        assert len(loop) == 3
        for batch in loop:
            if not one.step(batch).isfinite():
                break
    assert len(loop.findings) == 1

    for optimizers in ([[one.optimizer, two.optimizer]], [one.optimizer, two.optimizer]):
        with raises():
            for batch in watch(iter(batches(2, 0)), [one.model, two.model], *optimizers):
                one.step(batch + 1)
                two.step(batch)

    training = Training()
    assert [watched(training, [2, 0], on_failure="skip").skipped for _ in range(2)] == [1, 2]


def debug_trace():
    with trace(on_failure="pdb"):
        Training().step(*batches(0))


def debug_guard():
    with raises():
        guarded(Training(), [0], on_failure="pdb")


def debug_watch():
    with raises():
        watched(Training(), [0], on_failure="pdb")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
