"""`whynan.watch` for Lightning, imported as `lightning` or as `pytorch_lightning`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sized
from typing import Any

from torch.optim import Optimizer
from torch.utils.data import DataLoader

from whynan.events.listener import Advance, Listener
from whynan.events.subscriptions import subscribed
from whynan.integrations.callbacks import Callback, FrameworkWatcher, shadowed
from whynan.reports.text import say
from whynan.torch_internals.samplers import Indices

__all__ = ["WatchCallback"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _package() -> Any:
    """Return the Lightning that is imported, or else one that is installed. The two are copies."""
    imported = [name for name in _PACKAGES if name in sys.modules]
    installed = [name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    if not installed:
        raise ImportError("this callback needs `pip install 'whynan[lightning]'`")
    return importlib.import_module((imported or installed)[0])


_lightning = _package()


class _LastIndices(Listener):
    """Remembers the dataset indices of the batch that was fetched last."""

    follows_indices = True
    indices: Indices = None

    def next_batch(self, iterator: Any, advance: Advance) -> tuple[Any, Indices]:
        batch, self.indices = advance()
        return batch, self.indices


class WatchCallback(Callback, _lightning.Callback):  # type: ignore[misc, name-defined]
    """Vetoes a step with a NaN or Inf in it, replays it under the tracer and explains it.

    Use it as `Trainer(callbacks=[WatchCallback()])`. It takes the options of `whynan.guard`,
    and `log=False` keeps the history out of the Trainer's loggers.
    """

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._detach()
        self._loader = _LastIndices()
        self._until_detached(subscribed(self._loader))  # The loader starts before the training does.

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if reason := _why_unwatchable(trainer):
            say(f"is not watching this training, because {reason}")
            self._detach()
            return
        watcher = self._start(module, trainer.optimizers, trainer.global_step)
        epochs = trainer.fit_loop.epoch_loop
        for loop in (epochs.automatic_optimization, epochs.manual_optimization):
            run = functools.partial(self._run_batch, trainer, watcher, loop.run)
            self._until_detached(shadowed(loop, "run", run))

    def on_train_batch_end(self, trainer: Any, module: Any, *args: Any) -> None:
        is_due = trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate()
        if self._watcher is not None and self._log and is_due:
            for step, scalars in self._watcher.take_scalars(max(trainer.global_step - 1, 0)):
                for logger in trainer.loggers:
                    logger.log_metrics(dict(scalars), step=step)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if self._watcher is not None:
            self._watcher.end_epoch()

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        self._detach()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._detach()

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._detach()  # When the Tuner ends a fit, Lightning calls only this hook.

    def _run_batch(self, trainer: Any, watcher: FrameworkWatcher, run: Callable[..., Any], *args: Any) -> Any:
        """Replace the optimization loop's `run`. Its last argument is the keywords of `training_step`."""
        *position, inputs = args
        module, step = trainer.lightning_module, trainer.global_step
        accumulates = trainer.fit_loop._should_accumulate()
        if "any" in inputs:
            watcher.no_replay_reason = "Here training_step draws its own batches from dataloader_iter"

        def replay_batch(**inputs: Any) -> None:
            with _replaying(trainer, step, accumulates), _restoring_requires_grad(module):
                run(*position, OrderedDict(inputs))

        def run_batch() -> Any:
            with _restoring_requires_grad(module):
                return run(*args)

        watcher.begin_batch(
            {} if watcher.no_replay_reason else inputs,
            replay_batch,
            indices=self._loader.indices if _fetches_on_demand(trainer.train_dataloader) else None,
            step=step,
            batches_per_step=trainer.accumulate_grad_batches if module.automatic_optimization else None,
        )
        if (result := watcher.attempt(run_batch)) is None:
            return {}
        watcher.end_batch()
        return result


def _why_unwatchable(trainer: Any) -> str | None:
    if not trainer.optimizers or not trainer.optimizers[0].param_groups:
        return "it has no optimizer"
    if not all(isinstance(optimizer, Optimizer) for optimizer in trainer.optimizers):
        return "its optimizer is no torch optimizer"
    if trainer.strategy.handles_gradient_accumulation:
        return f"{type(trainer.strategy).__name__} updates the weights itself, where no update can be vetoed"
    return None


def _fetches_on_demand(loader: Any) -> bool:
    """Return whether the batch in training is always the last one fetched.

    Lightning prefetches from a loader that has no length.
    """
    return isinstance(loader, DataLoader) and isinstance(loader.batch_sampler, Sized)


@contextlib.contextmanager
def _restoring_requires_grad(module: Any) -> Iterator[None]:
    """Undo a `toggle_optimizer` that an exception, or the end of a replay, leaves in force."""
    try:
        yield
    except BaseException:
        for parameter, requires_grad in module._param_requires_grad_state.items():
            parameter.requires_grad = requires_grad
        module._param_requires_grad_state = {}
        raise


@contextlib.contextmanager
def _replaying(trainer: Any, step: int, accumulates: bool) -> Iterator[None]:
    """Rewind the Trainer to the batch, and keep the replay out of its counts, logs and profile."""
    module, epochs = trainer.lightning_module, trainer.fit_loop.epoch_loop
    if module.automatic_optimization:
        progress = epochs.automatic_optimization.optim_progress
        steps = progress.optimizer.step
    else:
        progress = steps = epochs.manual_optimization.optim_step_progress
    with contextlib.ExitStack() as exits:
        exits.callback(progress.load_state_dict, progress.state_dict())
        steps.total.completed = step
        for owner, name, value in (
            (trainer.fit_loop, "_should_accumulate", lambda: accumulates),
            (trainer, "profiler", _lightning.profilers.PassThroughProfiler()),
            (module, "log", lambda *args, **kwargs: None),
            (module, "_current_fx_name", module._current_fx_name),
        ):
            exits.enter_context(shadowed(owner, name, value))
        yield
