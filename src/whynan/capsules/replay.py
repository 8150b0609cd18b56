"""Replaying a capsule: its slice becomes a `Graph`, which runs under the checks of the allowlist."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from whynan import faults
from whynan.capsules import allowlist
from whynan.capsules.arguments import decode_argument, tensor_named
from whynan.capsules.format import MAX_TENSOR_BYTES, SavedCall, Slice
from whynan.graph.calls import Call, leaves
from whynan.graph.graph import Graph
from whynan.graph.interpreter import RERUN_ERRORS, Interpreter
from whynan.graph.nodes import Edge, GraphNode
from whynan.graph.sites import Site
from whynan.graph.transforms import Differentiation
from whynan.ops.traits import op_for
from whynan.results.codec import FormatError
from whynan.torch_internals.operators import enum_arguments


@dataclass(frozen=True)
class SliceResult:
    """The numbers of NaN, Inf and all elements in the last op's result, or in its derivatives."""

    nans: int
    infinities: int
    elements: int
    recurs: bool
    """Whether that is the saved failure."""


def replay_slice(piece: Slice, saved: Mapping[str, Tensor]) -> SliceResult:
    """Run a slice on its saved tensors.

    Raise a FormatError if an op is not allowed, rejects its arguments or would need too much memory.
    """
    for op in piece.ops:
        allowlist.allowed_operator(op.name)
    _check_size(piece, saved)
    loaded, interpreter = _LoadedSlice(piece, saved), Interpreter(_with_checked_arguments)
    for op, node in zip(piece.ops[:-1], loaded.graph.nodes, strict=False):
        with _as_format_error(op):
            interpreter.run(node)
    with _as_format_error(piece.ops[-1]):
        results = _run_last(piece, loaded, interpreter)
        nans = sum(int(result.isnan().sum()) for result in results)
        infinities = sum(int((result.isinf() & ~result.isnan()).sum()) for result in results)
    recurs = nans > 0 or (infinities > 0 and not piece.expects_nan)
    return SliceResult(nans, infinities, sum(result.numel() for result in results), recurs)


class _LoadedSlice:
    """A slice as a graph. An empty placeholder, with an edge, stands for each result that an op reads."""

    def __init__(self, piece: Slice, saved: Mapping[str, Tensor]) -> None:
        self._tensors = dict(saved)
        self._edges: dict[str, Edge] = {}
        """By the name of a result. A later op may reuse a name."""
        nodes: list[GraphNode] = []
        for clock, op in enumerate(piece.ops):
            if nodes:
                self._name_results(piece.ops[clock - 1], nodes[-1])
            with _as_format_error(op):
                nodes.append(self._node(op, clock))
        self.graph = Graph(nodes)

    def value_of(self, name: str, interpreter: Interpreter) -> Tensor:
        """Return the tensor that a name stands for at the last op."""
        tensor = tensor_named(name, self._tensors)
        computed = interpreter.read(self._edges.get(name))
        return tensor if computed is None else computed

    def _name_results(self, op: SavedCall, node: GraphNode) -> None:
        for output, name in enumerate(op.outputs):
            self._tensors[name], self._edges[name] = torch.empty(0, device="meta"), Edge(node, output)

    def _node(self, op: SavedCall, clock: int) -> GraphNode:
        operator = op_for(allowlist.allowed_operator(op.name))
        args = tuple(decode_argument(argument, self._tensors) for argument in op.args)
        kwargs = {name: decode_argument(argument, self._tensors) for name, argument in op.kwargs.items()}
        # `Call` pairs arguments with names, and would silently drop these.
        if len(operator.bind(args, kwargs)) != len(args) + len(kwargs):
            raise TypeError("there are too many, or one is given twice")
        operands = set(map(id, leaves([*args, *kwargs.values()])))
        edges = {id(self._tensors[n]): e for n, e in self._edges.items() if id(self._tensors[n]) in operands}
        call = Call(Site.without_source(operator, clock, step=0), args, kwargs, None)
        return GraphNode(call, edges=edges, lost=frozenset(edges))


def _with_checked_arguments(node: GraphNode) -> GraphNode:
    """Return the node, unless it has an argument that a kernel would follow without checking it."""
    call, name = node.call, node.call.func.__name__
    given = call.named()
    if any(isinstance(given.get(argument), int) for argument in enum_arguments(call.func)):
        raise FormatError(f"{name} is given a number for a dtype, a layout or a memory format")
    allowlist.check_arguments(name, {argument: call.get(argument) for argument in call.op.schema.arguments})
    return node


def _check_size(piece: Slice, saved: Mapping[str, Tensor]) -> None:
    """Refuse a slice that would compute too much, by running it on meta tensors, which have only shapes."""
    graph = _LoadedSlice(piece, {name: tensor.to("meta") for name, tensor in saved.items()}).graph
    interpreter, needed = Interpreter(_with_checked_arguments), 0
    for op, node in zip(piece.ops, graph.nodes, strict=True):
        with _as_format_error(op):
            if node is graph.nodes[-1] and op.name.partition(".")[0] in allowlist.SEQUENCE_KERNELS:
                needed += _bytes_for_all_pairs(interpreter.with_new_operands(node).call.args)
            else:
                results = interpreter.run(node) or []
                # Batch norm's updated statistics come last, and the op does not return them.
                if len(op.outputs) != len(results) - len(node.call.written()):
                    raise ValueError(f"it does not return {len(op.outputs)} tensors")
                needed += sum(result.numel() * result.element_size() for result in results)
        if needed > MAX_TENSOR_BYTES:
            raise FormatError(f"its ops would compute more than the limit of {MAX_TENSOR_BYTES >> 20} MiB")


def _bytes_for_all_pairs(args: tuple[Any, ...]) -> int:
    """Return about what a kernel needs that pairs each position of `args[0]` with each of a sequence."""
    longest = max(max(value.shape, default=1) for value in args if isinstance(value, Tensor))
    return 8 * math.prod(args[0].shape[:-1]) * longest


def _run_last(piece: Slice, loaded: _LoadedSlice, interpreter: Interpreter) -> list[Tensor]:
    """Return the last op's failing result, or its derivatives."""
    last, derivative = loaded.graph.nodes[-1], piece.derivative
    if derivative is None:
        return [(interpreter.run(last) or [])[piece.output]]
    inputs = [loaded.value_of(name, interpreter) for name in derivative.inputs]
    gradient = None if derivative.gradient is None else loaded.value_of(derivative.gradient, interpreter)
    differentiation = Differentiation()
    current = interpreter.with_new_operands(last)
    tracked = differentiation.track(current, lambda operand: any(operand is each for each in inputs))
    with torch.enable_grad():
        results = Interpreter(_with_checked_arguments).run(tracked) or []
        return differentiation.gradients(results[piece.output], gradient, derivative.order)


@contextlib.contextmanager
def _as_format_error(op: SavedCall) -> Iterator[None]:
    """Raise a FormatError that names `op` in place of any error from running it."""
    try:
        yield
    except FormatError:
        raise
    except faults.ours(
        *RERUN_ERRORS, AssertionError
    ) as error:  # meta kernels, which are Python, use `assert`
        reason = str(error).partition("\n")[0]
        raise FormatError(f"{op.name} rejects its arguments: {reason}") from None
