"""One run of an operator, with its tensors detached, and experiments on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from whynan.graph.sites import Site
from whynan.ops.traits import Op
from whynan.torch_internals.dispatch import without_warnings
from whynan.values import floats

Substitute = Callable[[str, Any], Any]


class Call(NamedTuple):
    site: Site
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    copies: dict[int, Tensor] | None = None
    """Operands as they were before the op, by `id` of the argument, which later writes cannot reach."""
    size: int = 0

    @property
    def op(self) -> Op:
        return self.site.op

    @property
    def func(self) -> Any:
        return self.site.op.func

    def aliased(self) -> Call:
        """This call with aliases of its tensors, fit to be kept."""
        kwargs = self.kwargs and {name: detached(value) for name, value in self.kwargs.items()}
        return Call(self.site, detached(self.args), kwargs, detached(self.result), None, self.size)

    def named(self) -> dict[str, Any]:
        return self.op.bind(self.args, self.kwargs)

    def get(self, name: str, default: Any = None) -> Any:
        return self.named().get(name, self.op.schema.defaults.get(name, default))

    def operands(self) -> Iterator[tuple[str, Any]]:
        """Each tensor and number that the op reads, with its argument's name."""
        for name, value in self.named().items():
            if name not in self.op.unread:
                for leaf in leaves(value):
                    if isinstance(leaf, Tensor | int | float | complex):
                        yield name, leaf

    def inputs(self) -> list[Tensor]:
        return [value for _, value in self.operands() if isinstance(value, Tensor)]

    def written(self) -> list[Tensor]:
        return written_tensors(self.op, self.args, self.kwargs)

    def outputs(self) -> list[Tensor]:
        """The returned tensors, then those written without being returned."""
        if type(self.result) is Tensor and not self.op.schema.written:
            return [self.result]
        returned = returned_tensors(self.op, self.result)
        if self.op.first_result_only:
            return returned
        if self.op.schema.outs or (returned and self.op.in_place):
            return self.written()
        return returned + self.written()

    def before(self, tensor: Tensor) -> Tensor | None:
        """An operand's values as the op read them, or None if it overwrote them and no copy was kept."""
        if self.copies and id(tensor) in self.copies:
            return self.copies[id(tensor)]
        return None if any(tensor is target for target in self.written()) else tensor

    def parts(self) -> list[Call]:
        """A foreach or fused op as one call per tensor; any other call whole."""
        if not self.op.per_tensor:
            return [self]
        count = len(self.args[0])

        def part(value: Any, index: int) -> Any:
            return [value[index]] if isinstance(value, list | tuple) and len(value) == count else value

        return [
            self._replace(
                args=tuple(part(value, index) for value in self.args),
                kwargs={name: part(value, index) for name, value in self.kwargs.items()},
                result=part(self.result, index),
            )
            for index in range(count)
        ]

    @property
    def only_moves(self) -> bool:
        return self.op.moves and not self.get("accumulate") and not self.get("reduce")

    @property
    def repeatable(self) -> bool:
        """Whether running it again can neither draw random numbers nor do anything unknown."""
        schema = self.op.schema
        return schema.namespace == "aten" and (not schema.is_random or self.get("dropout_p") == 0)

    def substituted(self, substitute: Substitute) -> Call:
        """This call with `substitute(argument name, value)` for each tensor and number."""

        def visit(name: str, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [visit(name, item) for item in value]
            return substitute(name, value) if isinstance(value, Tensor | int | float | complex) else value

        named = {name: visit(name, value) for name, value in self.named().items()}
        kwargs = {name: named.pop(name) for name in self.kwargs}
        return Call(self.site, tuple(named.values()), kwargs, None)

    def rerun(self, substitute: Substitute) -> list[Tensor]:
        """The outputs of the op on substituted operands. Whatever it writes is copied first."""

        def safely(name: str, value: Any) -> Any:
            value = substitute(name, value)
            return value.clone() if name in self.op.schema.written and isinstance(value, Tensor) else value

        return self.substituted(safely).run()

    def run(self) -> list[Tensor]:
        result = without_warnings(lambda: self.func(*self.args, **self.kwargs))  # the real call gave them
        return self._replace(result=result).outputs()


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def returned_tensors(op: Op, result: Any) -> list[Tensor]:
    returned = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
    return returned[:1] if op.first_result_only else returned


def written_tensors(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if not op.schema.written:
        return []
    if op.schema.written == ("self",) and args and isinstance(args[0], Tensor):
        return [args[0]]
    named = op.bind(args, kwargs)
    if named.get("training") is False:  # batch norm only reads its statistics then
        return []
    return [
        leaf for name in op.schema.written for leaf in leaves(named.get(name)) if isinstance(leaf, Tensor)
    ]


def detached(value: Any) -> Any:
    """Aliases of the tensors in `value` that keep no graph alive and do not count as references to them."""
    if isinstance(value, Tensor):
        return value.data
    if isinstance(value, list | tuple):
        return tuple(map(detached, value))
    return value


def size_of(tensors: list[Tensor]) -> int:
    return sum(values.nbytes for values in map(floats, tensors) if values is not None)
