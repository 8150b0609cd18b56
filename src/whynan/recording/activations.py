"""Activation magnitudes, read from the autograd graph just before the backward pass.

Module hooks would turn off fused paths, upset torch.compile and end up in pickled models. The graph already
holds the activations, so a layer's output is taken to be the first tensor saved downstream of it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from whynan.batched_read import for_each_kind
from whynan.torch_internals.autograd import CAN_READ_SAVED, output_dtype, saved_tensors
from whynan.torch_internals.tensors import is_plain, peaks
from whynan.values import floats

MAX_NODES_BETWEEN_LAYERS = 300
"""The walk ends after this many nodes without a new layer, so it sees only the end of an unrolled RNN."""
MAX_PARAMETERS = 4
"""A node with more parameters is a whole compiled region or a fused stack, and is not taken for a layer."""

_REARRANGING = ("TBackward", "ToCopy", "Transpose", "Permute", "View", "Expand", "Unsqueeze", "Reshape")
_MASKING = ("MaskedFill", "Where")
_RESULTS = ("result", "output")
_INPUTS = ("input", "mat1", "self")


@dataclass
class Activations:
    """Largest magnitudes, still on their devices, by the id of a parameter of the layer."""

    outputs: dict[int, Tensor] = field(default_factory=dict)
    inputs: dict[int, Tensor] = field(default_factory=dict)
    """For the layers whose input needs no gradient: the data, or frozen features."""
    half: set[int] = field(default_factory=set)
    """The layers that compute in float16."""


def sample_activations(roots: Sequence[Tensor], wanted: set[int]) -> Activations:
    """Return the largest activation of each layer in the autograd graph of `roots`.

    The walk is breadth-first, from the loss toward the inputs. A node that takes a parameter is a layer. Few
    nodes save their own output, so `downstream` carries to each node the nearest tensor that a later node
    saved, which stands in for it. If `wanted` has any parameter ids, the walk ends once all are seen.
    """
    found = Activations()
    if not CAN_READ_SAVED:
        return found
    queue: deque[Any] = deque(root.grad_fn for root in roots if root.grad_fn is not None)
    downstream: dict[Any, Tensor | None] = dict.fromkeys(queue)
    seen: set[int] = set()
    nodes_left = MAX_NODES_BETWEEN_LAYERS
    while queue and not (wanted and seen >= wanted):
        nodes_left -= 1
        if not nodes_left:
            break
        node = queue.popleft()
        saved = {name: t for name, t in saved_tensors(node) if name != "tensors" and _is_measurable(t)}
        activation = next((saved[name] for name in _RESULTS if name in saved), downstream[node])
        if node.name().startswith(_MASKING):  # its fill value says nothing of the layer above
            activation = None
        parameters = []
        for source, _ in node.next_functions:
            if (parameter := _parameter_behind(source)) is not None:
                parameters.append(parameter)
            elif source is not None and source not in downstream:
                downstream[source] = next((t for t in saved.values() if t.grad_fn is source), activation)
                queue.append(source)
        if len(parameters) > MAX_PARAMETERS or seen.issuperset(parameters):
            continue
        seen.update(parameters)
        nodes_left = MAX_NODES_BETWEEN_LAYERS
        layer = parameters[0]
        if activation is not None:
            found.outputs[layer] = activation
            if output_dtype(node) is torch.float16:
                found.half.add(layer)
        for name in _INPUTS:
            if name in saved and not saved[name].requires_grad:
                found.inputs[layer] = saved[name]
    return Activations(_peaks_of(found.outputs), _peaks_of(found.inputs), found.half)


def _parameter_behind(node: Any) -> int | None:
    """Return the `id` of the leaf that is behind a node, if only casts and views lie between."""
    while node is not None and node.name().startswith(_REARRANGING):
        node = node.next_functions[0][0]
    leaf = getattr(node, "variable", None)
    return None if leaf is None else id(leaf)


def _is_measurable(tensor: Tensor) -> bool:
    return is_plain(tensor) and floats(tensor) is tensor and tensor.numel() > 0 and not tensor.is_complex()


def _peaks_of(by_layer: dict[int, Tensor]) -> dict[int, Tensor]:
    distinct = {id(tensor): tensor.detach() for tensor in by_layer.values()}
    found = dict(zip(distinct, for_each_kind(peaks, list(distinct.values())), strict=True))
    return {layer: found[id(tensor)] for layer, tensor in by_layer.items()}
