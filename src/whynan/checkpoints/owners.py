"""Finding the parameter that optimizer state belongs to, when the optimizer saved only its number.

A parameter's name is certain if the file gives it, or if no other weight has its shape. Otherwise the order
narrows the choice, on the assumption that each group lists its parameters in the model's order.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from whynan.checkpoints import conventions
from whynan.checkpoints.contents import Keys, Leaf, SavedOptimizer, Slot, spell
from whynan.checkpoints.stored import Shape, StoredTensor
from whynan.results.checkpoints import Owner

Groups = list[list[Shape | None]]
"""The shape of each parameter in each group, or None where its state does not show it."""
Choices = list[list[list[str]]]
"""The names that each parameter in each group may have."""


@dataclass(frozen=True)
class NamedWeight:
    name: str
    tensor: StoredTensor
    leaf: Leaf


def find_owners(optimizers: Sequence[SavedOptimizer], tensors: Sequence[NamedWeight]) -> dict[Keys, Owner]:
    """Return the owner of each slot, by the slot's keys. `tensors` has a tied weight once."""
    names = {weight.tensor: weight.name for weight in tensors}
    weights = [
        weight
        for weight in tensors
        if weight.tensor.is_float and conventions.leaf(weight.name) not in conventions.RUNNING_STATISTICS
    ]
    weights = [w for w in weights if not conventions.is_average(spell(w.leaf.holder))] or weights
    of_shape = Counter(weight.tensor.shape for weight in weights)
    shapes = [[[_parameter_shape(slot) for slot in group] for group in each.groups] for each in optimizers]
    claims = _counted([group for groups in shapes for group in groups])
    owners = {}
    for optimizer, groups in zip(optimizers, shapes, strict=True):
        place = spell(optimizer.keys) if len(optimizers) > 1 else ""
        has_its_model = _counted(groups) <= of_shape
        columns = (chain(*optimizer.groups), chain(*groups), chain(*_choices(groups, weights)))
        for slot, shape, candidates in zip(*columns, strict=True):
            if slot.name or slot.parameter:
                name = names.get(slot.parameter) if slot.parameter else slot.name
                candidates, is_certain = [str(name)] if name else [], bool(name)
            else:
                is_unique = shape is not None and of_shape[shape] == claims[shape] == 1
                is_certain = has_its_model and is_unique and len(candidates) == 1
            owners[slot.keys] = Owner(slot.keys[-1], place, tuple(candidates), is_certain)
    return owners


def _counted(groups: Groups) -> Counter[Shape]:
    return Counter(shape for shape in chain(*groups) if shape is not None)


def _parameter_shape(slot: Slot) -> Shape | None:
    state = slot.state if isinstance(slot.state, dict) else {}
    shapes = {key: value.shape for key, value in state.items() if isinstance(value, StoredTensor)}
    for key in conventions.FULL_SIZE_STATE:
        if key in shapes:
            return shapes[key]
    if "exp_avg_sq_row" in shapes and "exp_avg_sq_col" in shapes:  # the Adafactor of transformers
        return shapes["exp_avg_sq_row"] + shapes["exp_avg_sq_col"][-1:]
    if "row_var" in shapes and "col_var" in shapes:  # torch's
        return shapes["row_var"][:-1] + shapes["col_var"][-1:]
    others = set(shapes.values()) - {()}
    return others.pop() if len(others) == 1 else None


def _choices(groups: Groups, weights: list[NamedWeight]) -> Choices:
    """Match against each state dict that could be the optimizer's model, or else against all together."""
    models = defaultdict(list)
    for weight in weights:
        models[weight.leaf.holder].append(weight)
    needed = _counted(groups)

    def fitting(options: Iterable[list[NamedWeight]]) -> list[list[NamedWeight]]:
        return [model for model in options if model and needed <= Counter(w.tensor.shape for w in model)]

    matches = []
    for model in fitting(models.values()) or fitting([weights]):
        [trained, *_] = fitting([[w for w in model if not conventions.is_average(w.name)], model])
        matches.append(_match(groups, trained))
    if not matches and 2 * (needed & Counter(w.tensor.shape for w in weights)).total() > needed.total():
        return _match_by_shape(groups, weights)  # A few of its parameters were not saved.
    return [
        [[name for match in matches for name in match[g][position]] for position in range(len(group))]
        for g, group in enumerate(groups)
    ]


def _names_by_shape(model: list[NamedWeight]) -> dict[Shape, list[str]]:
    names = defaultdict(list)
    for weight in model:
        names[weight.tensor.shape].append(weight.name)
    return names


def _match_by_shape(groups: Groups, model: list[NamedWeight]) -> Choices:
    names = _names_by_shape(model)
    return [[[] if shape is None else names[shape] for shape in group] for group in groups]


def _match(groups: Groups, model: list[NamedWeight]) -> Choices:
    if not all(weight.leaf.is_in_order for weight in model):
        return [_match_by_layer_numbers(group, _names_by_shape(model)) for group in groups]
    # A weight that must be in one group is in no other, which may settle more.
    taken: dict[str, int] = {}
    while True:
        choices = []
        for g, group in enumerate(groups):
            free = [weight for weight in model if taken.get(weight.name, g) == g]
            if (found := _match_in_order(group, free)) is None:  # The order is not the model's.
                return _match_by_shape(groups, model)
            choices.append(found)
        settled = {names[0]: g for g, group in enumerate(choices) for names in group if len(names) == 1}
        if settled.keys() == taken.keys():
            return choices
        taken = settled


def _match_in_order(group: list[Shape | None], model: list[NamedWeight]) -> list[list[str]] | None:
    """Return what each parameter can be if the group is a subsequence of the model, or None if it is not."""
    shapes = [weight.tensor.shape for weight in model]

    def greedily(wanted: Iterable[Shape | None], places: Iterable[int]) -> list[int]:
        left = iter(places)
        return [next((at for at in left if shape in (None, shapes[at])), -1) for shape in wanted]

    earliest = greedily(group, range(len(model)))
    if -1 in earliest:
        return None
    latest = greedily(reversed(group), reversed(range(len(model))))[::-1]
    return [
        [model[at].name for at in range(first, last + 1) if shape in (None, shapes[at])]
        for shape, first, last in zip(group, earliest, latest, strict=True)
    ]


def _match_by_layer_numbers(group: list[Shape | None], by_shape: dict[Shape, list[str]]) -> list[list[str]]:
    """Match without the model's order, of which the names still show a part: layers.0 precedes layers.1."""
    in_group = _counted([group])
    neighbours = {shape: _known_neighbours(by_shape[shape]) for shape in in_group}
    seen: Counter[Shape] = Counter()
    choices: list[list[str]] = []
    for shape in group:
        if shape is None:
            choices.append([])
            continue
        earlier, later = seen[shape], in_group[shape] - seen[shape] - 1
        seen[shape] += 1
        absent = len(by_shape[shape]) - in_group[shape]
        choices.append(
            [
                name
                for name, (before, after) in neighbours[shape].items()
                if max(before - earlier, 0) + max(after - later, 0) <= absent
            ]
        )
    return choices


def _known_neighbours(names: list[str]) -> dict[str, tuple[int, int]]:
    """Return how many of the other names are known to come before each name, and how many after it."""

    def numbers(name: str) -> list[tuple[Keys, int]]:
        parts = tuple(name.split("."))
        return [(parts[:at], int(part)) for at, part in enumerate(parts) if part.isdecimal()]

    stacks: dict[Keys, Counter[int]] = defaultdict(Counter)
    for name in names:
        for stack, number in numbers(name):
            stacks[stack][number] += 1
    result = {}
    for name in names:
        gaps = [
            (other - own, count) for stack, own in numbers(name) for other, count in stacks[stack].items()
        ]
        result[name] = (
            sum(count for gap, count in gaps if gap < 0),
            sum(count for gap, count in gaps if gap > 0),
        )
    return result
