"""Finding the optimizers and the models of a program that has named none."""

from __future__ import annotations

from typing import cast

from torch import nn
from torch.optim import Optimizer

from whynan.events.listener import Backward
from whynan.models import ModelFinder, live_instances, parameters_of
from whynan.recording.by_hand import ByHand
from whynan.watching.check import SURVEY_EVERY
from whynan.watching.step import MAX_MICRO_BATCHES
from whynan.watching.training import Training
from whynan.weak_maps import WeakMap


class FoundTraining(Training):
    """What one thread is training. It grows as the thread calls models and steps optimizers."""

    def __init__(self, constructed: WeakMap[Optimizer, None]) -> None:
        """`constructed` has the program's live optimizers, on any thread."""
        super().__init__()
        self.by_hand: ByHand | None = None
        """The stand-in for the optimizer, while the thread's backward passes lead to none."""
        self.has_new_leaves = False
        """Whether the latest such pass had other leaves than the one before, as each of a sampler's has."""
        self._constructed = constructed
        self._finder = ModelFinder()
        self._called: WeakMap[nn.Module, int] = WeakMap()
        """For each outermost module, how many optimizers had been met when its own was looked for."""
        self._met: WeakMap[Optimizer, None] = WeakMap()
        self._passes_without_update = 0
        self._leaves_are_steady = self._has_searched = False

    def optimizers_of(self, module: nn.Module) -> list[Optimizer]:
        """Return the optimizers of a module that are not watched. Only its first call searches."""
        if self._called.get(module) == len(self._constructed.entries):
            return []
        self._called[module] = len(self._constructed.entries)
        own, watched = set(map(id, nn.Module.parameters(module))), self.optimizers
        others = (each for each in self._constructed.live_keys() if each not in watched)
        return [each for each in others if not own.isdisjoint(map(id, parameters_of(each)))]

    def is_new(self, optimizer: Optimizer) -> bool:
        return optimizer not in self._met

    def add(self, optimizer: Optimizer, *, alone: bool) -> None:
        """Watch another optimizer. If `alone`, let go of the others until they step again."""
        self._met[optimizer] = None
        if optimizer is not cast(Optimizer, self.by_hand):
            self.by_hand = None
        kept = [] if alone else [each for each in self.optimizers if not isinstance(each, ByHand)]
        weights = (weight for each in (*kept, optimizer) for weight in parameters_of(each))
        self.replace(self._finder.owners(weights), [*kept, optimizer])

    def note_update(self) -> None:
        self._passes_without_update = 0

    def is_by_hand(self, backward: Backward) -> bool:
        """Return whether no optimizer is going to use the gradients of a pass. Then `by_hand` has its leaves.

        Beside a live optimizer that takes a while to tell, since it may train copies of the leaves.
        """
        self._passes_without_update += 1
        count, optimizers = self._passes_without_update, self._constructed
        if optimizers and (count <= MAX_MICRO_BATCHES or not backward.accumulates):
            return False
        if self.by_hand is not None and self._leaves_are_steady and count % SURVEY_EVERY:
            return True
        if self.by_hand is None and optimizers and count % MAX_MICRO_BATCHES != 1:
            return False
        stand_in = self.by_hand or ByHand()
        self.has_new_leaves = not stand_in.find_parameters(backward)
        self._leaves_are_steady = backward.accumulates and not self.has_new_leaves
        leaves = set(map(id, stand_in.param_groups[0]["params"]))
        if self.by_hand is None and not self._has_searched:  # An unpickled optimizer was never constructed.
            self._has_searched = True
            for each in live_instances(Optimizer):
                if "param_groups" in vars(each) and not leaves.isdisjoint(map(id, parameters_of(each))):
                    optimizers[each] = None
        owned = (id(weight) for each in optimizers.live_keys() for weight in parameters_of(each))
        self.by_hand = stand_in if leaves and leaves.isdisjoint(owned) else None
        return self.by_hand is not None

    def let_go_of_leaves(self) -> None:
        if self.by_hand is not None:
            self.by_hand.param_groups[0]["params"], self._leaves_are_steady = [], False
