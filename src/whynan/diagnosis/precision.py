"""Rerunning the calls behind a bad element in float64, to see whether more precision avoids it."""

from __future__ import annotations

from whynan import faults
from whynan.graph.evidence import Evidence
from whynan.graph.graph import Graph
from whynan.graph.interpreter import RERUN_ERRORS, Interpreter
from whynan.graph.origin_graph import calls_of
from whynan.graph.transforms import in_float64, widest
from whynan.values import Index, all_finite

MAX_ELEMENTS = 1 << 24


def float64_avoids(evidence: Evidence, index: Index) -> bool | None:
    """Return whether the element is finite when the calls that led to it are all rerun in float64.

    Return None if it is float64 already, or if the failing call cannot be rerun. An earlier call that
    cannot be rerun is left as recorded. So a failure proves nothing if an operand from outside the rerun
    has been rounded to 16 bits.
    """
    calls = calls_of(evidence)
    elements = sum(tensor.numel() for call in calls for tensor in (*call.inputs(), *call.outputs()))
    if evidence.result.dtype == widest(evidence.result.dtype) or elements > MAX_ELEMENTS:
        return None
    graph = Graph.of([*(part for call in calls[:-1] for part in call.parts()), evidence.call], evidence)
    interpreter = Interpreter(in_float64)
    for node in graph.nodes:
        with faults.suppress(*RERUN_ERRORS):
            interpreter.run(node)
    if (results := interpreter.results.get(graph.nodes[-1])) is None:
        return None
    result = results[evidence.output]
    if all_finite([result[index] if result.dim() else result]):
        return True
    operands = ((node.edges.get(id(each)), each) for node in graph.nodes for each in node.call.inputs())
    outside = (each for edge, each in operands if edge is None or edge.node not in interpreter.results)
    return None if any(each.is_floating_point() and each.itemsize <= 2 for each in outside) else False
