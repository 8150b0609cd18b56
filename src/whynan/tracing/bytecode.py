"""What the expressions of a code object read, and which statements change a variable. No source is read."""

from __future__ import annotations

import bisect
import dis
import itertools
import math
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

Path = tuple[str, ...]
"""A variable and the attributes that are taken of it, as in `self.config.fill`."""

_VARIABLES = ("FAST", "NAME", "GLOBAL", "DEREF")
_ENDS_STATEMENT = ("STORE_", "POP_TOP", "RETURN_", "YIELD_VALUE")
_NON_FINITE_TEXTS = {sign + word for sign in ("", "+", "-") for word in ("inf", "infinity", "nan")}
"""The strings that `float` turns into a non-finite number."""
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))


class Expression(NamedTuple):
    """The instructions that compute the operands of one instruction."""

    offsets: range
    reads: tuple[Path, ...]
    literals: tuple[float, ...]
    """The non-finite numbers in it."""
    conversions: tuple[tuple[Path, float], ...]
    """Each call whose argument is a string for such a number, as in `float("inf")`, with its function."""
    inner: tuple[CodeType, ...]
    """Its comprehensions and lambdas."""
    divides: bool


class Assignment(NamedTuple):
    """A statement that assigns to `target` or to an item of it, or that calls a method for its effect."""

    target: Path
    value: Expression
    replaces: bool
    is_one_of_several: bool
    """Whether the statement has other targets, so that only a part of `value` reaches this one."""


class Bytecode:
    """The instructions of one code object, grouped into expressions by their positions.

    Positions mean the same in every Python release, whereas the stack effects of instructions do not.
    """

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self._all = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        self._offsets = [each.offset for each in self._all]
        self._jumps = [(each.offset, each.argval) for each in self._all if each.opcode in _JUMPS]
        self._changes: list[Assignment] | None = None

    def expression_at(self, offset: int) -> Expression:
        """Return the expression that a frame is evaluating when its `f_lasti` is `offset`."""
        return self._expression(self._index(offset), whole_line=False)

    def assigns_item_at(self, offset: int) -> bool:
        return self._all[self._index(offset)].opname in ("STORE_SUBSCR", "STORE_SLICE")

    def results(self) -> list[Expression]:
        """Return the expressions that the code returns, yields or collects in a comprehension."""
        ends = ("RETURN_VALUE", "YIELD_VALUE", "LIST_APPEND", "MAP_ADD")
        return [self._expression(at) for at, each in enumerate(self._all) if each.opname in ends]

    def changes(self) -> list[Assignment]:
        if self._changes is None:
            self._changes = [change for at in range(len(self._all)) for change in self._changes_at(at)]
        return self._changes

    def reaching(self, path: Path, offset: int) -> tuple[list[Assignment], bool]:
        """Return the changes to `path` that can be in force at `offset`, the nearest first.

        The flag says whether the value that it had on entering the code can be in force too.
        """
        changes = [change for change in reversed(self.changes()) if change.target[: len(path)] == path]
        found, since = [], -1
        for change in changes:
            if (end := change.value.offsets[-1]) < offset:
                found.append(change)
                can_be_skipped = any(source < end < target <= offset for source, target in self._jumps)
                if change.replaces and change.target == path and not can_be_skipped:
                    since = end
                    break
        loop_end = max((source for source, target in self._jumps if since < target <= offset), default=-1)
        found += [change for change in changes if offset <= change.value.offsets[-1] < loop_end]
        return found, since < 0

    def _index(self, offset: int) -> int:
        return max(bisect.bisect_right(self._offsets, offset) - 1, 0)

    def _first(self, last: int, whole_line: bool) -> int:
        """Return the index at which the operands of an instruction begin. None is written before it."""
        line, column = _start(self._all[last])
        at = last
        while at > 0:
            earlier = self._all[at - 1]
            start = _start(earlier)
            if start[0] and start < (line, 0 if whole_line else column):
                break
            if start[0] != line and earlier.opname.startswith(_ENDS_STATEMENT):
                break
            at -= 1
        return at

    def _expression(self, last: int, whole_line: bool = True) -> Expression:
        first = self._first(last, whole_line)
        run = [each for each in self._all[first : last + 1] if each.opname not in ("PRECALL", "PUSH_NULL")]
        reads = [path for _, path in _reads(run)]
        literals: list[float] = []
        conversions: list[tuple[Path, float]] = []
        for at, each in enumerate(run):
            if each.opname == "LOAD_CONST" and isinstance(each.argval, str):
                is_argument = _opname(run, at + 1) == "CALL" and not _is_compared(run, at + 1)
                if is_argument and each.argval.strip().lower() in _NON_FINITE_TEXTS:
                    conversions += [(path, float(each.argval)) for _, path in _reads(run[:at])][-1:]
            elif each.opname == "LOAD_CONST" and not _is_compared(run, at):
                parts = each.argval if isinstance(each.argval, tuple) else (each.argval,)
                literals += [part for part in parts if isinstance(part, float) and not math.isfinite(part)]
        return Expression(
            offsets=range(self._offsets[first], self._offsets[last] + 1),
            reads=tuple(dict.fromkeys(reads)),
            literals=tuple(literals),
            conversions=tuple(conversions),
            inner=tuple(each.argval for each in run if isinstance(each.argval, CodeType)),
            divides=any(each.opname == "BINARY_OP" and each.argrepr in ("/", "/=") for each in run),
        )

    def _changes_at(self, at: int) -> Iterator[Assignment]:
        last = self._all[at]
        if not last.opname.startswith(("STORE_", "POP_TOP")):
            return
        run = self._all[self._first(at, whole_line=True) : at + 1]
        targets: list[Path] = [(name,) for name in _variables(last, "STORE")]
        if not targets:  # The object that is changed is the one that the target's text begins with.
            targets = [path for each, path in _reads(run) if _start(each) == _start(last)][-1:]
        if last.opname == "STORE_ATTR":
            targets = [(*path, last.argval) for path in targets]
        replaces = last.opname not in ("STORE_SUBSCR", "STORE_SLICE", "POP_TOP")
        neighbours = (*self._all[max(at - 1, 0) : at], *self._all[at + 1 : at + 2])
        is_one_of_several = len(targets) > 1 or any(
            each.opname.startswith(("STORE_", "UNPACK_")) and _start(each)[0] == _start(last)[0]
            for each in neighbours
        )
        for target in targets:
            yield Assignment(target, self._expression(at), replaces, is_one_of_several)


def _start(instruction: dis.Instruction) -> tuple[int, int]:
    position = instruction.positions
    return (position.lineno or 0, position.col_offset or 0) if position else (0, 0)


def _opname(run: list[dis.Instruction], at: int) -> str:
    return run[at].opname if at < len(run) else ""


def _variables(instruction: dis.Instruction, action: str) -> list[str]:
    """Return the variables that an instruction loads or stores. From Python 3.13, it can be two at once."""
    words = instruction.opname.split("_")
    actions = [word for word, kind in itertools.pairwise(words) if kind in _VARIABLES]
    names = instruction.argval if len(actions) > 1 else (instruction.argval,)
    return [name for word, name in zip(actions, names, strict=False) if word == action]


def _reads(run: list[dis.Instruction]) -> Iterator[tuple[dis.Instruction, Path]]:
    """Yield each path that is loaded for more than a comparison, with its first instruction."""
    for at, each in enumerate(run):
        *others, name = _variables(each, "LOAD") or [""]
        yield from ((each, (other,)) for other in others)
        end = at
        while name and _opname(run, end + 1) in ("LOAD_ATTR", "LOAD_METHOD"):
            end += 1
        if name and not _is_compared(run, end):
            yield each, (name, *(attribute.argval for attribute in run[at + 1 : end + 1]))


def _is_compared(run: list[dis.Instruction], at: int) -> bool:
    """Return whether the value that an instruction gives is only tested, as in `x == -inf`."""
    return _opname(run, at + 1 + (_opname(run, at + 1) == "UNARY_NEGATIVE")) == "COMPARE_OP"
