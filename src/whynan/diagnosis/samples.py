"""Following the batch dimension through recorded calls, to tell which samples an op's bad elements are in.

Views are not recorded, so between calls the dimension is kept as a stride of the storage. It is lost at
any op that is not known to keep it, and then no sample is named.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from whynan.diagnosis.upstream.elements import reduced_dims
from whynan.graph.calls import Call
from whynan.graph.evidence import Evidence
from whynan.graph.graph import calls_behind
from whynan.ops.spec import Family
from whynan.results.finding import Samples
from whynan.torch_internals.tensors import is_strided
from whynan.tracing.samples import BatchDim, BatchStride, DeliveredBatches, bad_samples
from whynan.values import covers_storage, storage_id


def samples_of(evidence: Evidence, batches: DeliveredBatches) -> Samples | None:
    """Return the samples that hold an origin's bad elements. A derivative's are those of its forward op."""
    call, bad = evidence.call, evidence.bad
    if call.site.node is not None and call.site.code is None:
        if evidence.forward is None:
            return None
        call = evidence.forward
        candidates = [*call.outputs()[:1], *call.inputs()[:1]] if call.op.spec.factors is None else []
    else:
        candidates = [call.outputs()[evidence.output]]
    tensor = next((each for each in candidates if each.shape == bad.shape), None)
    if tensor is None:
        return None
    earlier = [each for each in evidence.ancestors if each.site.clock < call.site.clock]
    follower = _Follower(evidence, batches)
    for each in reversed(list(calls_behind(tensor, [*earlier, call]))):
        follower.follow(each)
    return bad_samples(bad, follower.dims_of(tensor))


class _Follower:
    def __init__(self, evidence: Evidence, batches: DeliveredBatches) -> None:
        self._evidence, self._batches = evidence, batches
        self._strides: dict[int, list[BatchStride]] = {}

    def dims_of(self, tensor: Tensor) -> list[BatchDim]:
        """Return a tensor's batch dimensions. A table of pairs has two."""
        if not is_strided(tensor):
            return []
        given, strides = self._batches.stride_of(tensor), self._strides.get(storage_id(tensor))
        if given and (given.batch.indices or not strides):
            strides = [given]
        return [along for stride in strides or () if (along := stride.in_view(tensor))]

    def follow(self, call: Call) -> None:
        for output in call.outputs():
            if call.op.per_tensor or not is_strided(output):
                continue
            dims = _agreed(list(self._into(call, output)), output)
            if dims or covers_storage(output):
                strides = [BatchStride.of(output, *along) for along in dims]
                self._strides[storage_id(output)] = strides

    def _into(self, call: Call, output: Tensor) -> Iterator[BatchDim]:
        operands = [(name, each) for name, each in call.operands() if isinstance(each, Tensor)]
        if call.op.name == "cat":
            joined = [[d for d in self.dims_of(t) if d.dim == call.get("dim") % t.dim()] for _, t in operands]
            if all(joined) and len({dims[0].batch for dims in joined}) == 1:
                yield joined[0][0]._replace(rows=torch.cat([dims[0].rows for dims in joined]))
        for name, tensor in operands:
            for along in self.dims_of(tensor):
                if call.op.name == "index" and name == "self":
                    yield from self._indexed(call, along)
                elif (dim := _output_dim(call, name, tensor, along.dim, output)) is not None:
                    yield along._replace(dim=dim)

    def _indexed(self, call: Call, along: BatchDim) -> Iterator[BatchDim]:
        """Follow `x[indices]`, where whole dimensions come first and then one-dimensional indices."""
        indices = list(call.get("indices"))
        first = next(at for at, index in enumerate(indices) if index is not None)
        if any(index is None or index.dim() != 1 for index in indices[first:]):
            return
        if along.dim < first:
            yield along
        elif along.dim >= len(indices):
            yield along._replace(dim=along.dim - (len(indices) - first - 1))
        elif (index := self._evidence.intact(call, indices[along.dim])) is not None:
            yield along._replace(dim=first, rows=along.rows[index.cpu()])


def _agreed(dims: list[BatchDim], output: Tensor) -> list[BatchDim]:
    """Return each dimension on which the operands agree. A DataLoader's batch outranks a model's input."""
    fitting = [d for d in dims if 0 <= d.dim < output.dim() and len(d.rows) == output.shape[d.dim]]
    fitting = [d for d in fitting if d.batch.indices] or fitting
    # An operand that is all of one sample says nothing about the dimensions.
    fitting = [d for d in fitting if (d.rows != d.rows[:1]).any()] or fitting
    by_dim = {d.dim: d for d in fitting}
    return [
        chosen
        for chosen in by_dim.values()
        if all(d.batch == chosen.batch and d.rows.equal(chosen.rows) for d in fitting if d.dim == chosen.dim)
    ]


def _output_dim(call: Call, name: str, tensor: Tensor, dim: int, output: Tensor) -> int | None:
    """Return the dimension of the output that dimension `dim` of an operand becomes, if it stays one."""
    op, spec, rank = call.op, call.op.spec, tensor.dim()
    named = call.get("dim", call.get("dims"))
    acted_on = [named] if isinstance(named, int) else list(named or ())
    if op.pointwise or op.name in ("where", "masked_fill", "clone"):
        return dim + output.dim() - rank
    if spec.factors:
        if name == spec.factors[0]:
            return dim if dim < rank - 1 else None
        return dim if name == spec.factors[1] and rank > 1 and dim != rank - 2 else None
    if op.name == "stack":
        return dim + (dim >= acted_on[0] % output.dim())
    if op.name == "embedding":
        return dim if name == "indices" else None
    if op.name == "gather" and name == "index":
        return dim
    if op.name in ("index", "index_select", "index_add", "scatter_add") and name != "self":
        return None
    if spec.family is Family.CTC_LOSS:
        return 0 if dim == (name == "log_probs") else None
    if name == "self" and output.dim() < rank and (spec.reduction or acted_on):
        removed = reduced_dims(call)
        return None if dim in removed else dim - sum(each < dim for each in removed)
    if dim in [each % rank for each in acted_on]:
        return None
    if op.moves and not acted_on and not spec.selects and "pad" not in op.name:
        return None
    return dim if dim == 0 or output.dim() == rank else None
