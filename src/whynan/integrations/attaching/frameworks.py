"""Attaching to the libraries that need more than torch's events, each as soon as it is imported."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from whynan.events.loaders import with_indices
from whynan.integrations.attaching.program import Program
from whynan.integrations.callbacks import Callback
from whynan.torch_internals.import_hook import after_imports
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Patches

_TRAINERS = {
    "transformers.trainer": (Patch.TRAINER_TRAIN, "transformers"),
    "lightning.pytorch.trainer.trainer": (Patch.LIGHTNING_FIT, "lightning"),
    "pytorch_lightning.trainer.trainer": (Patch.PYTORCH_LIGHTNING_FIT, "lightning"),
}
"""By the module that has it, the method that trains, and whynan's module with the callback for it."""


class Frameworks:
    def __init__(self, program: Program, others_train: Callable[[], bool]) -> None:
        self.callbacks: list[Callback] = []
        """Those of the trainings that are running."""
        self._program, self._others_train = program, others_train
        self._patches = Patches()

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        def adding_callback(patch: Patch, integration: str) -> Callable[[Any], None]:
            return lambda _: self._patches.wrap(patch, lambda train: self._with_callback(train, integration))

        actions = {module: adding_callback(*row) for module, row in _TRAINERS.items()}
        try:
            with after_imports({**actions, "accelerate.data_loader": lambda _: self._follow_accelerate()}):
                yield
        finally:
            self._patches.undo()

    def _with_callback(self, train: Function, integration: str) -> Function:
        """Give each Trainer whynan's callback for the length of its `train` or `fit`, unless it has one."""

        def train_watched(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            holder, session = getattr(trainer, "callback_handler", trainer), self._program.session
            callback: Callback = import_module(f"whynan.integrations.{integration}").WatchCallback(log=False)
            callback._options, callback._shared = session.options, session
            if not any(isinstance(each, Callback) for each in holder.callbacks):
                holder.callbacks.insert(0, callback)  # It must come before those that save checkpoints.
            self.callbacks.append(callback)
            try:
                result = train(trainer, *args, **kwargs)
                if callback in holder.callbacks and callback._session is None and not self._others_train():
                    session.unchecked["framework"] = "A Trainer's training, in which no update can be vetoed."
                return result
            finally:
                self.callbacks.remove(callback)
                callback._detach()
                holder.callbacks[:] = [each for each in holder.callbacks if each is not callback]

        return train_watched

    def _follow_accelerate(self) -> None:
        """Note the indices of a prepared loader's batches. It moves them, and reads one ahead."""

        def noting_indices(batches: Iterator[Any]) -> Iterator[Any]:
            for batch, indices in with_indices(lambda: batches):
                self._program.batches.add(batch, indices)
                yield batch

        def wrap(iterate: Function) -> Function:
            return lambda loader: iterate(loader) if self.callbacks else noting_indices(iterate(loader))

        self._patches.wrap(Patch.ACCELERATE_SHARD, wrap)
