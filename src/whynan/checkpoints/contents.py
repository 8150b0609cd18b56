"""Sorting a checkpoint's tree into weights, optimizers, bookkeeping and counters."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from whynan.checkpoints import conventions
from whynan.checkpoints.folders import SUFFIXES
from whynan.checkpoints.scanning import single_value
from whynan.checkpoints.stand_ins import StandIn
from whynan.checkpoints.stored import PickledModule, SortedStateDict, StateDict, StoredTensor
from whynan.results.checkpoints import Part, RunCount

Keys = tuple[str, ...]


@dataclass(frozen=True)
class Leaf:
    """A tensor, or a float that is not finite."""

    keys: Keys
    value: StoredTensor | float
    part: Part
    depth: int
    """How many of the keys lead to its holder: its state dict, its outermost module or its optimizer slot."""
    holder_type: type

    @property
    def holder(self) -> Keys:
        return self.keys[: self.depth]

    @property
    def is_in_order(self) -> bool:
        return self.holder_type is not SortedStateDict


@dataclass(frozen=True)
class Slot:
    """One parameter's place in an optimizer."""

    keys: Keys
    state: Any
    name: str | None
    """The parameter's name, if the optimizer saved it."""
    parameter: StoredTensor | None
    """The parameter, if the whole optimizer was pickled."""


@dataclass(frozen=True)
class SavedOptimizer:
    keys: Keys
    groups: list[list[Slot]]


@dataclass
class Contents:
    leaves: list[Leaf] = field(default_factory=list)
    optimizers: list[SavedOptimizer] = field(default_factory=list)
    loss_scale: float | None = None
    progress: dict[RunCount, int] = field(default_factory=dict)


def spell(keys: Iterable[str]) -> str:
    """Join keys with dots, and with a colon after the name of a file."""
    return "".join(key + (":" if key.endswith((*SUFFIXES, ".json")) else ".") for key in keys)[:-1]


def sort_out(tree: Any) -> Contents:
    walk = _Walk()
    walk.visit(tree, (), Part.MODEL, None)
    contents = walk.contents
    for counter, names in conventions.COUNTERS.items():
        if (count := _find_count(tree, names)) is not None:
            contents.progress[counter] = count
    slots = [slot for optimizer in contents.optimizers for group in optimizer.groups for slot in group]
    steps = [_as_count(slot.state.get("step")) for slot in slots if isinstance(slot.state, dict)]
    if known := [step for step in steps if step is not None]:
        contents.progress[RunCount.OPTIMIZER_STEP] = max(known)
    return contents


class _Walk:
    def __init__(self) -> None:
        self.contents = Contents()
        self._seen: set[int] = set()

    def visit(self, value: Any, keys: Keys, part: Part, holder: tuple[int, type] | None) -> None:
        """Note each leaf below `value`. `holder` is its holder's depth and type, once they are known."""
        if isinstance(value, StoredTensor) or (isinstance(value, float) and not math.isfinite(value)):
            if part is Part.MODEL:
                part = _part_of(value, keys, is_in_state_dict=holder is not None)
            depth, holder_type = holder or (max(len(keys) - 1, 0), dict)
            self.contents.leaves.append(Leaf(keys, value, part, depth, holder_type))
        if not isinstance(value, dict | list) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if _is_optimizer(value):
            self._visit_optimizer(value, keys)
            part, holder = Part.OPTIMIZER, None
        elif isinstance(value, StateDict):
            holder = holder or (len(keys), type(value))
        if isinstance(value, dict) and "growth_factor" in value and isinstance(value.get("scale"), float):
            self.contents.loss_scale = value["scale"]
            part = Part.OPTIMIZER
        for position, (key, child) in enumerate(_items(value)):
            self.visit(child, (*keys, _key_text(key, position)), part, holder)

    def _visit_optimizer(self, optimizer: Any, keys: Keys) -> None:
        # A distributed checkpoint turns the numbers into strings.
        states = {_slot_id(key): state for key, state in optimizer["state"].items()}
        groups: list[list[Slot]] = []
        for _, group in _items(optimizer["param_groups"]):
            names = dict(_items(group.get("param_names")))
            groups.append([])
            for position, key in _items(group.get("params")):
                slot_keys = (*keys, "state", _key_text(key, sum(map(len, groups))))
                name = key if isinstance(key, str) and not key.isdecimal() else names.get(position)
                state = states.get(_slot_id(key))
                groups[-1].append(
                    Slot(slot_keys, state, name, key if isinstance(key, StoredTensor) else None)
                )
                self.visit(state, slot_keys, Part.OPTIMIZER, (len(slot_keys), dict))
            self._seen.add(id(group.get("params")))  # In a whole optimizer these are the model's weights.
        self.contents.optimizers.append(SavedOptimizer(keys, groups))


def _is_optimizer(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("state"), dict):
        return False
    groups = _items(value.get("param_groups"))
    return bool(groups) and all(isinstance(group, dict) for _, group in groups)


def _items(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, dict):
        return list(container.items())
    return list(enumerate(container)) if isinstance(container, list) else []


def _slot_id(key: Any) -> Any:
    return key if isinstance(key, StoredTensor) else str(key)


def _key_text(key: Any, position: int) -> str:
    return str(position if isinstance(key, StoredTensor | StandIn | type | dict) else key)


def _part_of(value: StoredTensor | float, keys: Keys, is_in_state_dict: bool) -> Part:
    """Return the part of a leaf that is outside any optimizer."""
    if isinstance(value, float) or not (value.is_float or is_in_state_dict):
        return Part.BOOKKEEPING
    named = [key for key in keys if not key.isdecimal()]
    last = conventions.leaf(named[-1]) if named else ""
    if last in conventions.UNMISTAKABLE_STATE:
        return Part.OPTIMIZER
    if is_in_state_dict or conventions.words(last) & {"weight", "bias"}:
        return Part.MODEL
    # A key with dots in it is a module's, even in a dict that is not known to be a state dict.
    is_metric = last in keys and bool(conventions.words(last) & conventions.METRIC_WORDS)
    is_setting = not conventions.SETTINGS.isdisjoint(keys)
    return Part.BOOKKEEPING if is_metric or is_setting else Part.MODEL


def _find_count(tree: Any, names: tuple[str, ...]) -> int | None:
    """Look for a counter at the top of the tree, and then one level down."""
    if not isinstance(tree, dict):
        return None
    below = [
        value
        for key, value in tree.items()
        if isinstance(value, dict)
        and key not in conventions.SETTINGS
        and not isinstance(value, PickledModule)
        and not conventions.is_average(str(key))
    ]
    counts = (_as_count(holder.get(name)) for holder in (tree, *below) for name in names)
    return next((count for count in counts if count is not None), None)


def _as_count(value: Any) -> int | None:
    number = single_value(value) if isinstance(value, StoredTensor) else value
    is_whole = type(number) is int or (type(number) is float and number.is_integer())
    return int(number) if is_whole else None  # type: ignore[arg-type]
