"""What whynan patches: only what its table lists, each attribute once, and all of it undone."""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from watched_runs import batches, make, step_of

import whynan
from whynan.torch_internals.patch_table import Patch, When, page


def attributes():
    """The functions of every imported torch module and of its classes, by owner and name."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    values = [value for module in modules for value in list(vars(module).values())]
    classes = {id(value): value for value in values if issubclass(type(value), type)}
    owners = [*modules, *classes.values()]
    return {(id(owner), name): value for owner in owners for name, value in list(vars(owner).items())}


def changed_since(before):
    now = attributes()
    return {key for key, value in before.items() if callable(value) and now.get(key) is not value}


def wrappers_on(patch):
    """How many of whynan's functions lie between the attribute and torch's own, by way of their closures."""
    function, count = getattr(patch.owner, patch.attribute), 0
    while "whynan" in Path(getattr(function, "__code__", wrappers_on.__code__).co_filename).parts[-4:-1]:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        inner = [each for each in cells if getattr(each, "__name__", None) == function.__name__]
        count, function = count + 1, next((each for each in inner if each is not function), None)
        if function is None or not hasattr(function, "__code__"):
            break
    return count


ROWS = [patch for patch in Patch if patch.when not in (When.RUN_WATCH, When.OVERLAY_LIBRARY)]
TORCH_ROWS = [patch for patch in ROWS if patch.path.startswith("torch")]


def test_the_manual_lists_the_table():
    assert (Path(__file__).parents[1] / "docs" / "patches.md").read_text(encoding="utf-8") == page()


def test_nested_entry_points_wrap_each_listed_attribute_once_and_restore_it():
    model, optimizer = make()
    listed = {(id(patch.owner), patch.attribute) for patch in ROWS}
    with whynan.trace():  # Let torch import whatever it imports late.
        step_of(model, optimizer)(batches(1)[0])
    before = attributes()
    with whynan.trace(), whynan.trace():
        for batch in whynan.watch(DataLoader(batches(1), batch_size=None), model, optimizer):
            step_of(model, optimizer)(batch)
            during, depths = changed_since(before), {patch: wrappers_on(patch) for patch in TORCH_ROWS}
    assert (id(torch.autograd), "_engine_run_backward") in during
    assert during <= listed
    assert depths[Patch.BACKWARD] == depths[Patch.SCALE] == max(depths.values()) == 1
    assert changed_since(before) == set()


def test_a_step_is_counted_once_by_every_listener():
    class Subclassed(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    torch.optim.SGD([torch.ones(1)])  # Now both classes run the step hooks.
    model, optimizer = make(Subclassed)
    with whynan.trace() as trace:
        for batch in (watched := whynan.watch(batches(3), model, optimizer)):
            step_of(model, optimizer)(batch)
    assert trace.history.steps == watched.history.steps == 3
