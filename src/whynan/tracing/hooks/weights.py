"""Bad values that have been computed into parameters, optimizer state or buffers."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable

from torch import Tensor, nn

from whynan.graph.sites import place_of
from whynan.ops.traits import pseudo_op
from whynan.results.finding import BadValue, SymptomKind
from whynan.tracing.alarms import Alarm
from whynan.tracing.mode import TracingMode
from whynan.tracing.origins import Flow, OriginKind
from whynan.tracing.tracer import blamed, describe

Subject = Callable[[], str]


def check_state(
    mode: TracingMode,
    kind: SymptomKind,
    tensors: Iterable[tuple[Tensor, Subject]],
    matters: Callable[[Flow], bool],
) -> None:
    tracer, alarm = mode.tracer, None
    with tracer.guarded(f"check a {kind}"):
        bad = [
            (t, name, flows) for t, name in tensors if (flows := list(filter(matters, tracer.known_flows(t))))
        ]
        if bad:
            tensor, subject, _ = bad[0]
            site = mode.site(pseudo_op(kind), sys._getframe())
            alarm = Alarm(
                kind, describe(subject(), tensor), site, blamed([f for *_, flows in bad for f in flows])
            )
    tracer.sound(alarm)


def named(mode: TracingMode, tensor: Tensor, kind: str = "parameter") -> tuple[Tensor, Subject]:
    def subject() -> str:
        name = mode.tracer.names.of(tensor)
        if name.startswith("the "):  # a replay's names say what they are
            return name
        return f"the {kind} {name}" if name else f"a {kind}"

    return tensor, subject


def harms_a_weight(flow: Flow) -> bool:
    """Weights may be given -inf at the start, as the log of a zero probability, and keep it."""
    origin = flow.origin
    is_given = flow.value != BadValue.NAN and origin.phase == "forward" and not origin.site.op.in_place
    return flow.worked and origin.kind is not OriginKind.MASK and not is_given


def check_suspects(mode: TracingMode) -> None:
    if suspects := list(mode.tracer.suspects.values()):
        mode.tracer.suspects.clear()
        check_state(mode, "parameter", (named(mode, suspect) for suspect in suspects), harms_a_weight)


def check_models(mode: TracingMode) -> None:
    """Check the parameters of every model seen, which writes through `.data` reach unnoticed."""
    tracer = mode.tracer
    if tracer.weights_checked_at != tracer.bad_results:
        tracer.weights_checked_at = tracer.bad_results
        models = list(tracer.names.models.values())
        parameters = (named(mode, parameter) for model in models for parameter in model.parameters())
        check_suspects(mode)
        check_state(mode, "parameter", parameters, harms_a_weight)


def note_unwritten(mode: TracingMode, model: nn.Module) -> None:
    """Leftovers in memory are NaN only by chance, and tracing changes the chances."""
    for name, parameter in model.named_parameters():
        if not nn.parameter.is_lazy(parameter) and (site := mode.tracer.labels.never_written(parameter)):
            where = f" at {os.path.basename(place.file)}:{place.line}" if (place := place_of(site)) else ""
            mode.tracer.on_note(
                f"the parameter {name} was allocated{where} and no op has written it, "
                "so it holds whatever was in memory, which in another run may be NaN"
            )
            return
