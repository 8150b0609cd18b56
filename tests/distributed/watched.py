"""Ranks under `guard` and `watch`: one scenario after another, each saving what it saw."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from training import BAD_STEP, Run, save

import whynan
from whynan.distributed import voting
from whynan.torch_internals.process_groups import all_groups, operations_issued

FAULTS = ("data", "forward", "backward", "shard")


def train(run, entry, **options):
    """Watches the inner network, as a framework's callback does."""
    if entry == "guard":
        watched = whynan.guard(run.network, run.optimizer, **options)(run.step)
    else:
        watched = whynan.watch(run.loader, run.network, run.optimizer, **options)
    seen = {"raised": False}
    try:
        for batch in run.loader if entry == "guard" else watched:
            watched(batch) if entry == "guard" else run.step(batch)
    except whynan.NonFiniteError:
        seen["raised"] = True
    findings = [[each.rank, each.step, each.origin and each.origin.line] for each in watched.findings]
    return {**seen, "findings": findings, "skipped": watched.skipped}


def collectives():
    return sum(map(operations_issued, all_groups()))


def healthy(wrapper):
    for entry in ("plain", "guard", "watch"):
        run, before = Run(wrapper, norm=True), collectives()
        run.train() if entry == "plain" else train(run, entry)
        save(f"healthy {entry}", fingerprint=run.fingerprint(), collectives=collectives() - before)


def failing(wrapper):
    guilty = dist.get_world_size() - 1
    run = Run(wrapper)
    for step, batch in enumerate(run.loader):
        if step == BAD_STEP:
            save("before", fingerprint=run.fingerprint())
            run.network.first[2](torch.ones(4, 8))  # a skipped step has drawn its random numbers
        else:
            run.step(batch)
    save("without", fingerprint=run.fingerprint())
    for fault in FAULTS:
        for entry in ("guard", "watch"):
            for policy in ("raise", "skip"):
                run = Run(wrapper, fault, guilty)
                seen = train(run, entry, on_failure=policy)
                save(f"{fault} {entry} {policy}", **seen, fingerprint=run.fingerprint())
    save("optimizer", **train(Run(wrapper, "optimizer", guilty), "guard", on_failure="skip"))


def accumulating():
    run = Run("ddp", "forward", 1)
    try:
        for count, batch in enumerate(whynan.watch(run.loader, run.model, run.optimizer), 1):
            with contextlib.nullcontext() if count % 2 == 0 else run.model.no_sync():
                run.model(*batch).backward()
            if count % 2 == 0:
                run.optimizer.step()
                run.optimizer.zero_grad()
    except whynan.NonFiniteError as error:
        save("accumulating", rank=error.finding.rank, line=error.finding.origin.line)


def independent():
    """Each rank trains a model of its own, for a different number of steps."""
    run, before = Run("none", "forward", 1), collectives()
    run.loader = list(run.loader)[: 3 + 2 * dist.get_rank()]
    save("independent", **train(run, "guard", on_failure="skip"), collectives=collectives() - before)


def joining():
    run = Run("ddp")
    run.loader = list(run.loader)[: 3 + 2 * dist.get_rank()]
    with Join([run.model]):
        seen = train(run, "watch")
    save("joining", **seen)


def uneven():
    """Rank 0's loader runs out, and rank 1 breaks off at the same step."""
    run = Run("ddp")
    batches = list(run.loader)[: 3 + dist.get_rank()]
    for count, batch in enumerate(whynan.watch(batches, run.model, run.optimizer)):
        if count == 3:
            break
        run.step(batch)
    total = torch.ones(5)
    dist.all_reduce(total)
    save("uneven", total=total.tolist(), fingerprint=run.fingerprint())


def testing_its_own_loss():
    """Rank 1 keeps away from the update that rank 0 goes on to."""
    run = Run("ddp", "forward", 1)
    watched = whynan.watch(run.loader, run.model, run.optimizer, on_failure="skip")
    for batch in watched:
        run.optimizer.zero_grad()
        (loss := run.model(*batch)).backward()
        if loss.isfinite():
            run.optimizer.step()
    save("own test", skipped=watched.skipped, fingerprint=run.fingerprint())


def spiking():
    """Only rank 1's loss leaps, and clipping hides that from rank 0's gradient."""
    run = Run("ddp")
    watched = whynan.watch(list(run.loader) * 16, run.model, run.optimizer, skip_spikes=True)
    for step, batch in enumerate(watched):
        run.optimizer.zero_grad()
        (run.model(*batch) * (1e4 if (step, dist.get_rank()) == (70, 1) else 1)).backward()
        torch.nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
        run.optimizer.step()
    save("spiking", skipped=watched.skipped, fingerprint=run.fingerprint())


def one_rank_watched():
    voting.ROLL_CALL_TIMEOUT = 0.5
    run = Run("ddp")
    train(run, "watch") if dist.get_rank() == 0 else run.train()
    save("one rank watched", fingerprint=run.fingerprint())


dist.init_process_group("gloo")
if sys.argv[1] == "shapes":
    for scenario in (
        accumulating,
        independent,
        joining,
        uneven,
        testing_its_own_loss,
        spiking,
        one_rank_watched,
    ):
        scenario()
elif sys.argv[1] == "exception":
    save("exception", **train(Run(sys.argv[2], "exception", 1), "guard", on_failure="skip"))
else:
    healthy(sys.argv[1])
    failing(sys.argv[1])
