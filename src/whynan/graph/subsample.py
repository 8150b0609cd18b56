"""Cutting a graph's large tensors down to some of their rows, so that a rerun is cheap."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from whynan.graph.nodes import Edge, GraphNode
from whynan.graph.origin_graph import OriginGraph

MAX_ELEMENTS = 1 << 21
"""Of one operand. The trial of an edit holds about ten copies of it."""
MAX_DEPTH = 8
"""How many producers back the cut graph reaches."""


class Subsample(NamedTuple):
    """Which part of the operands a graph holds: `kept` of the `size` positions along dimension `dim`."""

    kept: int
    size: int
    dim: int


def subsampled(graph: OriginGraph, bad: Tensor | None) -> tuple[OriginGraph, Subsample | None] | None:
    """Return a graph whose operands are small enough, and what was cut. None if it cannot be cut that far.

    One dimension of the largest operand is cut, in every tensor that has it when aligned for broadcasting.
    The positions kept are those of its extremes, of some `bad` elements, and others evenly spaced.
    """
    largest = max(_origin_operands(graph), key=Tensor.numel, default=None)
    if largest is None or largest.numel() <= MAX_ELEMENTS:
        return graph, None
    allowed = [MAX_ELEMENTS * size // largest.numel() for size in largest.shape]
    dim = next((dim for dim, most in enumerate(allowed) if most >= 4), None)
    if dim is None or largest.layout != torch.strided or largest.is_complex():
        return None
    positions = _positions(largest, bad, dim, allowed[dim])
    cut = _Cut(positions, dim - largest.dim(), largest.shape[dim])
    small = OriginGraph(
        forward=graph.forward and cut.node(graph.forward),
        failing=graph.failing and cut.node(graph.failing),
        gradient=cut.operand("gradient", graph.gradient),
        order=graph.order,
    )
    if any(operand.numel() > MAX_ELEMENTS for operand in _origin_operands(small)):
        return None
    return small, Subsample(len(positions), largest.shape[dim], dim)


def is_small(node: GraphNode) -> bool:
    """Return whether a node that was not cut is still affordable to rerun."""
    return all(operand.numel() <= 4 * MAX_ELEMENTS for operand in node.call.inputs())


class _Cut:
    """Keeps `positions` along `dim`, which counts from the end, wherever that dimension has this `size`."""

    def __init__(self, positions: Tensor, dim: int, size: int) -> None:
        self._positions, self._dim, self._size = positions, dim, size
        self._tensors: dict[int, Tensor] = {}
        self._nodes: dict[GraphNode, GraphNode] = {}

    def operand(self, _: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dim() < -self._dim or value.shape[self._dim] != self._size:
            return value
        if id(value) not in self._tensors:
            self._tensors[id(value)] = value.index_select(self._dim, self._positions.to(value.device))
        return self._tensors[id(value)]

    def node(self, node: GraphNode, depth: int = MAX_DEPTH) -> GraphNode:
        if node not in self._nodes:
            cut, edges = node.substituted(self.operand), {}
            for operand in cut.call.inputs():
                if depth and (producer := cut.producer(operand)):
                    output = cut.edges[id(operand)].output
                    edges[id(operand)] = Edge(self.node(producer, depth - 1), output, operand.shape)
            self._nodes[node] = replace(cut, outputs=(), edges=edges)
        return self._nodes[node]


def _origin_operands(graph: OriginGraph) -> list[Tensor]:
    return [operand for node in (graph.forward, graph.failing) if node for operand in node.call.inputs()]


def _positions(tensor: Tensor, bad: Tensor | None, dim: int, most: int) -> Tensor:
    """Return the positions to keep along `dim`: the extremes, some bad ones, and an even spread."""
    size, others = tensor.shape[dim], [each for each in range(tensor.dim()) if each != dim]
    lows, highs = (tensor.amin(others), tensor.amax(others)) if others else (tensor, tensor)
    chosen = {int(lows.argmin()), int(highs.argmax())}
    if bad is not None and bad.dim() > dim and bad.shape[dim] == size:
        has_bad = bad.any([each for each in range(bad.dim()) if each != dim]) if bad.dim() > 1 else bad
        chosen.update(has_bad.nonzero().flatten()[: min(most // 4, 1024)].tolist())
    stride = max(math.ceil(size / (most - len(chosen))), size // 4096)
    return torch.tensor(sorted({*chosen, *range(0, size, stride)}))
