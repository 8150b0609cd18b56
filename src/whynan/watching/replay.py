"""Running a failed step again under the tracer, and leaving no mark of having done so."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import LBFGS, Optimizer

from whynan.results.finding import Finding
from whynan.session.inquiry import Inquiry
from whynan.session.remedies import Remedies
from whynan.session.settings import Settings
from whynan.torch_internals.compiling import on_compiled_call
from whynan.torch_internals.dispatch import untraced
from whynan.torch_internals.patching import Patches
from whynan.torch_internals.training import save_scaler
from whynan.tracing.hooks.active import active_mode
from whynan.tracing.origins import Batch
from whynan.watching import accumulation, batches
from whynan.watching.failure import Failure
from whynan.watching.hooks import Hooks
from whynan.watching.monitor import Monitor
from whynan.watching.snapshot import Buffers, RandomState, Rollback


class Replay:
    """Entering it rewinds the step and starts the tracer; its owner then runs each of `batches()`.

    It calls `on_end`, which may raise, as soon as there is nothing more to learn: at the first
    symptom, or else at the update that was vetoed. So what a step does after its update is not repeated.
    That call comes from a hook and never from inside an op, so the tracer can be left there.
    """

    def __init__(
        self,
        monitor: Monitor,
        failure: Failure,
        settings: Settings,
        on_end: Callable[[], object],
        remedies: Remedies,
    ) -> None:
        self.findings: list[Finding] = []
        self.own_tests: list[Finding] = []
        """The findings for bad values that the step's own test came upon."""
        self.indices: list[Any] | None = None
        """Those of the batch that was running when `findings` were made."""
        self.ran_compiled_code = False
        self._monitor = monitor
        self._parts = monitor.parts
        self._failure = failure
        self._settings = settings
        self._on_end = on_end
        self._remedies = remedies
        self._inputs = [batches.keep(each.batch) for each in failure.passes]
        self._in_last_pass = False
        self._updates = 0
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Replay:
        with contextlib.ExitStack() as exits, untraced():
            self._rewind(exits)
            self._inquiry = Inquiry(
                self._settings,
                step=self._failure.step,
                known=self._known(),
                history=self._monitor.recorder.history,
                on_findings=self._collect,
                remedies=self._remedies,
            )
            self._exits = exits.pop_all()
        self._exits.callback(self._collect_behind_exception)
        self._exits.enter_context(self._inquiry)
        patches, hooks = Patches(), Hooks(self)
        self._exits.callback(patches.undo)
        on_compiled_call(patches, self._note_compiled_call)
        self._exits.callback(hooks.remove)
        hooks.install(self._parts.optimizers)
        return self

    def __exit__(self, *details: Any) -> None:
        """Safe to call more than once."""
        self._exits.__exit__(*details)

    def batches(self) -> Iterator[Any]:
        for count, (each, batch) in enumerate(zip(self._failure.passes, self._inputs, strict=True), 1):
            self._in_last_pass = count == len(self._inputs)
            self.indices = self.indices if self.findings else each.indices
            mode = active_mode()
            with untraced():
                each.random.restore()
                if mode is not None and each.indices:
                    samples = Batch(len(each.indices), tuple(map(str, each.indices)))
                    for _, tensor in batches.tensors_in(batch):
                        mode.tracer.batches.register(tensor, samples)
            yield batch
        self._check_gradients()

    def _rewind(self, exits: contextlib.ExitStack) -> None:
        """Go back to the start of the step, and arrange to return to its end."""
        buffers = Buffers()
        buffers.save(self._parts.modules)
        exits.callback(buffers.restore)
        for parameter in self._parts.parameters():
            exits.callback(setattr, parameter, "grad", parameter.grad)
            # A replay may be cut short between freezing one network and thawing it.
            exits.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
        exits.enter_context(accumulation.rewound(len(self._inputs)))
        exits.callback(RandomState(self._parts.accelerators).restore)
        if self._failure.scaler is not None:
            exits.callback(save_scaler(self._failure.scaler))
        for optimizer in self._parts.optimizers:
            if self._must_update(optimizer):
                exits.callback(Rollback(optimizer).restore)
        self._monitor.progress.is_replaying = True
        exits.callback(setattr, self._monitor.progress, "is_replaying", False)
        self._monitor.undo()

    def _must_update(self, optimizer: Optimizer) -> bool:
        # An in-place error may be an update's doing, so the updates have to happen for it to recur.
        return self._failure.is_overwrite or isinstance(optimizer, LBFGS)

    def _known(self) -> dict[str, Tensor]:
        known = {f"the weight {name}": weight for name, weight in self._parts.weights().items()}
        known |= {f"the buffer {name}": buffer for name, buffer in self._parts.buffers().items()}
        for label, batch in zip(batches.labels(len(self._inputs)), self._inputs, strict=True):
            known |= {name + label: tensor for name, tensor in batches.tensors_in(batch)}
        return known

    def _collect(self, findings: list[Finding], stops: bool) -> None:
        if stops and not self.findings:
            self.findings = list(findings)
        self.own_tests += [each for each in findings if each.symptom and each.symptom.kind == "test"]

    def _collect_behind_exception(self) -> None:
        self.findings = self.findings or self._inquiry.behind_exception

    def _note_compiled_call(self) -> None:
        self.ran_compiled_code = True

    def _check_gradients(self) -> None:
        """The tracer checks a backward pass by itself, but not what the step does to the gradients next."""
        symptom = self._failure.symptom
        if self._failure.scaler is not None and symptom.kind != "scale":
            return
        checked = set(map(id, self._parts.parameters(self._failure.optimizer)))
        for name, weight in self._parts.weights().items():
            if not self.findings and weight.grad is not None and id(weight) in checked:
                self._inquiry.check(
                    weight.grad, "scale" if symptom.kind == "scale" else "gradient", f"the gradient of {name}"
                )

    # What the hooks report.

    def before_backward(self, losses: list[Tensor], scaler: GradScaler | None) -> None:
        if self._failure.is_solitary and self._in_last_pass:  # no other rank would answer its collectives
            self._on_end()
        self._end_if_explained()

    def after_backward(self) -> None:
        if self._failure.symptom.kind == "scale":  # before the scaler rewrites the gradients
            self._check_gradients()
        self._end_if_explained()

    def before_update(self, optimizer: Optimizer) -> None:
        self._end_if_explained()

    def allows(self, optimizer: Optimizer, scaler: GradScaler | None) -> bool:
        if optimizer is self._failure.optimizer:
            self._check_gradients()
        self._end_if_explained()
        if self._must_update(optimizer) and not self.findings:
            return True
        self._end_if_vetoed(optimizer)
        return False

    def after_update(self, optimizer: Optimizer) -> None:
        self._end_if_vetoed(optimizer)
        self._updates += self._in_last_pass and optimizer is self._failure.optimizer

    def _end_if_vetoed(self, optimizer: Optimizer) -> None:
        """End the replay if this is the update at which the step failed."""
        failure = self._failure
        if self._in_last_pass and optimizer is failure.optimizer and self._updates >= failure.own_updates:
            self._on_end()

    def _end_if_explained(self) -> None:
        if self.findings and self._monitor.peers.alone:
            self._on_end()
