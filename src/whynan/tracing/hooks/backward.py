"""Around a backward pass: the loss before it, the gradients after it, and autograd's in-place error."""

from __future__ import annotations

import re
import sys
from typing import Any

from torch import Tensor, nn

from whynan.graph.evidence import Write
from whynan.graph.sites import Site, place_of
from whynan.ops.traits import pseudo_op
from whynan.torch_internals import autograd
from whynan.torch_internals.patching import Function, Patches
from whynan.torch_internals.tensors import readable
from whynan.tracing.alarms import Alarm, Overwrite
from whynan.tracing.graph import SITE, BackwardPass
from whynan.tracing.hooks.active import while_tracing
from whynan.tracing.hooks.weights import check_suspects
from whynan.tracing.mode import TracingMode
from whynan.tracing.tracer import blamed, describe
from whynan.values import all_finite, floats

_BACKWARD = pseudo_op("backward")


def install(patches: Patches) -> None:
    autograd.wrap_engine(patches, _run_backward)
    autograd.wrap_custom_node_creation(patches, _tag_custom_node)


@while_tracing
def _tag_custom_node(mode: TracingMode, initialize: Function, node: Any) -> None:
    initialize(node)
    mode.nodes.tag_newest()
    name = type(node).__name__.removesuffix("Backward")
    setattr(node, SITE, mode.site(pseudo_op(name), sys._getframe()))


@while_tracing
def _run_backward(mode: TracingMode, run: Function, roots: Any, *args: Any, **kwargs: Any) -> Any:
    tracer = mode.tracer
    mode.nodes.tag_newest()
    outer = mode.backward if autograd.current_node() is not None else None
    site = mode.site(_BACKWARD, sys._getframe())
    if outer is None:
        check_suspects(mode)
        tracer.sound(_loss_alarm(mode, roots, site))
    this = BackwardPass(site, creates_graph=len(args) > 2 and bool(args[2]))
    before, previous, mode.backward = tracer.bad_results, mode.backward, this
    try:
        result = run(roots, *args, **kwargs)
    except RuntimeError as error:
        if autograd.OVERWRITE_MESSAGE in str(error):
            with tracer.guarded("find the in-place write"):
                tracer.overwrite = _overwrite(mode, roots, str(error), site) or Overwrite(
                    None, None, "", site
                )
        raise
    finally:
        mode.backward = previous
        if previous is None:
            tracer.tape.end_pass()
        mode.nodes.tag_newest()
        for hook in this.hooks:
            hook.remove()
    alarm = None
    if tracer.bad_results != before or (outer is None and tracer.scaling.flows):
        with tracer.guarded("check the gradients"):
            accumulates = kwargs.get("accumulate_grad", True)
            leaves = [*autograd.leaves_behind(roots), *this.leaves] if accumulates else list(args[3])
            if outer is not None:
                outer.leaves += [leaf for leaf in leaves if accumulates and isinstance(leaf, nn.Parameter)]
            else:
                leaves += _shards(mode) if accumulates and any(leaf.grad is None for leaf in leaves) else []
                gradients = [leaf.grad for leaf in leaves] if accumulates else result
                alarm = _gradient_alarm(
                    mode, roots if accumulates else (), list(zip(leaves, gradients, strict=True)), site
                )
    tracer.sound(alarm)
    return result


def _shards(mode: TracingMode) -> list[Tensor]:
    """FSDP takes the gradients off the graph's leaves, and leaves their sums on the sharded parameters."""
    models = list(mode.tracer.names.models.values())
    return [each for model in models for each in model.parameters() if hasattr(each, "device_mesh")]


def _loss_alarm(mode: TracingMode, roots: Any, site: Site) -> Alarm | None:
    with mode.tracer.guarded("check the loss"):
        for root in roots:
            flows = mode.tracer.flows_in(mode, root, site)
            if flows and (root.numel() == 1 or any(not flow.origin.is_low_priority for flow in flows)):
                return Alarm("loss", describe("the loss", root), site, blamed(flows), roots=[root])
    return None


def _gradient_alarm(mode: TracingMode, roots: Any, pairs: list[tuple[Any, Any]], site: Site) -> Alarm | None:
    tracer = mode.tracer
    if all_finite(gradient for _, gradient in pairs):
        return None
    bad = [(leaf, gradient) for leaf, gradient in pairs if not all_finite([gradient])]
    flows = blamed([flow for _, gradient in bad for flow in tracer.flows_in(mode, gradient, site)])
    leaf, gradient = bad[0]
    name = tracer.names.of(leaf) if isinstance(leaf, Tensor) else ""
    text = describe(f"the gradient of {name}" if name else "a gradient", gradient)
    if len(bad) > 1:
        text += ", as is one other" if len(bad) == 2 else f", as are {len(bad) - 1} others"
    if tracer.scaling.active:
        # The scaler will skip this step. That cures an overflow, and only conceals anything else.
        tracer.scaling.flows = list(flows)
        real = [f for f in flows if not f.origin.is_low_priority and not f.origin.is_handled]
        concealed = [
            f for f in real if f.origin.phase != "backward" or _cause(mode, f) == "singular-gradient"
        ]
        for flow in flows:
            flow.origin.is_handled = True
        text += ", which makes the GradScaler skip the step"
        return Alarm("gradient", text, site, tuple(concealed), stops=False) if concealed else None
    if (
        len(roots) == 1
        and (loss := floats(roots[0])) is not None
        and loss.numel() == 1
        and all_finite([loss])
    ):
        text += f", though the loss is finite ({loss.item():.4g})"
    return Alarm("gradient", text, site, flows, roots=roots)


def _cause(mode: TracingMode, flow: Any) -> str | None:
    return mode.tracer.archive.account(flow.origin).cause


def _overwrite(mode: TracingMode, roots: Any, message: str, site: Site) -> Overwrite | None:
    """Find the node that failed its version check: the latest to give the same message."""
    failing = [
        (node, tensor)
        for node in autograd.nodes_behind(roots)
        for tensor, complaint in autograd.overwritten_tensors(node)
        if complaint.partition("Hint")[0] == message.partition("Hint")[0]
    ]
    if not failing:
        return mode.tracer.overwrite
    node, tensor = max(failing, key=lambda pair: autograd.node_number(pair[0]))
    saved_by: Site = node.metadata.get(SITE) or mode.nodes.recover(node, None)
    if tensor is None and (call := mode.tracer.tape.find(saved_by)):
        fitting = (t for t in (*call.outputs(), *call.inputs()) if f" {list(t.shape)}]" in message)
        tensor = next((t for t in fitting if _writes_after(mode, t, saved_by)), None)
    if tensor is None:
        return Overwrite(saved_by, None, "", site)
    later = _writes_after(mode, tensor, saved_by)
    expected = int(message.partition("expected version ")[2].split()[0])
    counted = [write.site for write in later if write.version is not None and write.version >= expected]
    counted.sort(key=_is_through_data)
    return Overwrite(saved_by, counted[0] if counted else None, mode.tracer.names.of(tensor), site)


def _is_through_data(write: Site) -> bool:
    """`.data` has a version counter of its own, which starts at 0, so such a write is innocent."""
    place = place_of(write)
    return place is not None and re.search(r"\.data\b", place.source[place.column :]) is not None


def _writes_after(mode: TracingMode, tensor: Tensor, site: Site) -> list[Write]:
    values = readable(tensor)
    writes = () if values is None else mode.tracer.labels.writes.get(values.untyped_storage(), ())
    return [write for write in writes if write.site.clock > site.clock]
