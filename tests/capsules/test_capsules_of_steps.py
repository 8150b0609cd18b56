"""From guard and watch, a capsule also holds the failing step."""

import errno
import json
import os
import random
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from watched_runs import assert_identical, batches, make, state_of, step_of, under_guard, under_watch

import whynan
from whynan.capsules import saving
from whynan.cli import FOUND, main

either = pytest.mark.parametrize("under", [under_guard, under_watch])


def failure(under, step, data, model, optimizer, **options):
    with pytest.raises(whynan.NonFiniteError) as caught:
        under(step, data, model, optimizer, **options)
    return caught.value.finding


def saved_step(finding):
    folder = Path(finding.capsule)
    return json.loads((folder / "step.json").read_text()), load_file(folder / "step.safetensors")


@either
def test_the_batch_and_the_random_state_are_those_of_the_failing_step(under, tmp_path):
    (model, optimizer), data, draws = make(), batches(5, bad=[3]), []
    train = step_of(model, optimizer)

    def step(batch):
        draws.append((random.random(), np.random.rand(), torch.rand(1).item()))
        train(batch)

    finding = failure(under, step, data, model, optimizer, capsule=tmp_path)
    index, tensors = saved_step(finding)
    (only,) = index["passes"]
    batch = only["batch"]["batch"] if under is under_guard else only["batch"]
    assert index["step"] == 3
    assert_identical([tensors[entry["tensor"]] for entry in batch], list(data[3]))

    state = only["random"]
    version, words, spare = state["python"]
    random.setstate((version, tuple(words), spare))
    state["numpy"]["state"]["key"] = tensors[state["numpy"]["state"]["key"]["tensor"]].numpy()
    np.random.set_state(state["numpy"])
    torch.set_rng_state(tensors[state["torch"]["tensor"]])
    assert (random.random(), np.random.rand(), torch.rand(1).item()) == draws[3]
    assert not (Path(finding.capsule) / "weights.safetensors").exists()
    assert main(["replay", finding.capsule]) == FOUND


@either
def test_on_request_it_holds_the_weights_and_buffers_from_before_the_step(under, tmp_path):
    model, optimizer = make()
    for batch in batches(3):
        step_of(model, optimizer)(batch)
    before = state_of(model, optimizer)[0]
    model, optimizer = make()
    step, data = step_of(model, optimizer), batches(5, bad=[3])
    finding = failure(under, step, data, model, optimizer, capsule=tmp_path, capsule_weights=True)
    assert_identical(load_file(Path(finding.capsule) / "weights.safetensors"), dict(before))


@either
def test_skipped_steps_that_fail_alike_share_one_capsule(under, tmp_path, capsys):
    model, optimizer = make()
    data = batches(9, bad=[2, 4, 6])
    under(step_of(model, optimizer), data, model, optimizer, on_failure="skip", capsule=tmp_path)
    (folder,) = tmp_path.iterdir()
    assert capsys.readouterr().err.count(folder.name) == 1
    assert json.loads((folder / "step.json").read_text())["step"] == 2


@either
def test_a_healthy_run_writes_nothing(under, tmp_path):
    model, optimizer = make()
    under(step_of(model, optimizer), batches(3), model, optimizer, capsule=tmp_path / "capsules")
    assert not list(tmp_path.iterdir())


def test_a_bad_batch_is_saved_though_no_op_is_to_blame(tmp_path):
    (model, optimizer), data = make(), batches(3)
    data[1][0][4, 0] = torch.nan
    finding = failure(under_watch, step_of(model, optimizer), data, model, optimizer, capsule=tmp_path)
    index, tensors = saved_step(finding)
    assert tensors[index["passes"][0]["batch"][0]["tensor"]][4, 0].isnan()


def test_a_batch_of_any_structure_is_saved_as_data(tmp_path):
    @dataclass
    class Extras:
        names: list
        counts: np.ndarray
        spectrum: torch.Tensor

    Batch = namedtuple("Batch", "pair extras scale")
    model, optimizer = make()
    extras = Extras(["a", "b"], np.arange(3, dtype=np.uint16), torch.tensor([1 + 2j]))
    data, train = [Batch(batches(1, bad=[0])[0], {"extras": extras}, float("inf"))], step_of(model, optimizer)
    finding = failure(under_watch, lambda b: train(b.pair), data, model, optimizer, capsule=tmp_path)
    index, tensors = saved_step(finding)
    batch = index["passes"][0]["batch"]
    saved = batch["extras"]["extras"]
    assert (saved["names"], batch["scale"]) == (["a", "b"], "inf")
    assert tensors[saved["counts"]["tensor"]].tolist() == [0, 1, 2]
    assert saved["spectrum"]["complex"] and tensors[saved["spectrum"]["tensor"]].tolist() == [[1, 2]]


def test_a_step_past_the_limit_is_left_out_with_a_note(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_STEP_BYTES", 100)
    model, optimizer = make()
    data = batches(2, bad=[1])
    finding = failure(under_guard, step_of(model, optimizer), data, model, optimizer, capsule=tmp_path)
    assert any("exceed the limit" in note for note in finding.notes)
    assert not list(Path(finding.capsule).glob("step.*"))


@either
@pytest.mark.parametrize("room", range(4))
def test_a_disk_that_fills_at_any_write_loses_neither_the_finding_nor_the_run(
    under, room, tmp_path, monkeypatch, capsys
):
    def train(**options):
        model, optimizer = make()
        step, data = step_of(model, optimizer), batches(5, bad=[2])
        return under(step, data, model, optimizer, on_failure="skip", **options), state_of(model, optimizer)

    def fsync(_, writes=iter(range(99))):  # noqa: B008
        if next(writes) >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _, expected = train()
    monkeypatch.setattr(os, "fsync", fsync)
    run, state = train(capsule=tmp_path, capsule_weights=True)
    assert run.skipped == 1 and (under is under_watch or run.findings[0].cause == "domain")
    assert_identical(state, expected)
    assert "no space left" in " ".join(capsys.readouterr().err.split())
    assert not list(tmp_path.rglob(".whynan-*"))
    assert all((folder / "capsule.json").exists() for folder in tmp_path.iterdir())


def test_weights_without_a_capsule_are_refused():
    with pytest.raises(ValueError, match="capsule_weights needs a capsule"):
        whynan.guard(*make(), capsule_weights=True)
