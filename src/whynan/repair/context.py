"""What a rewrite has to work with: the finding, the user's syntax at its origin, and the recorded calls."""

from __future__ import annotations

import ast
import functools
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import final

import torch

from whynan.ops.syntax import OpSyntax
from whynan.repair.source import Change, SourceFile
from whynan.repair.steps import Record, Step
from whynan.repair.thinning import is_small
from whynan.repair.trial import Trial, is_float
from whynan.repair.usage import usage
from whynan.results.finding import Finding, Place, Role
from whynan.results.history import History

ONLY_A_RUN = "Not tried: only a new run can test this edit, and `whynan fix` makes one."


@dataclass(frozen=True)
class Candidate:
    """One way to mend the source."""

    advice: str
    changes: Sequence[Change]
    trial: str = ONLY_A_RUN
    caveat: str = ""
    """Where the edit changes the mathematics."""
    needs_a_run: bool = False
    """Too doubtful to show in a report; `whynan fix` may still try it."""
    lr_divisor: float | None = None


@final
@dataclass(frozen=True)
class AstRef:
    """A node of the user's syntax."""

    file: SourceFile
    node: ast.expr | ast.stmt

    @property
    def usage(self) -> OpSyntax | None:
        return usage(self.file, self.node)

    @property
    def is_statement(self) -> bool:
        """Whether it is there for its effect alone, as `x.sqrt_()` and `x **= 2` are."""
        return isinstance(self.node, ast.stmt) or isinstance(self.file.parents[self.node], ast.Expr)


@dataclass
class RewriteContext:
    finding: Finding
    record: Record
    history: History | None
    parsed: dict[str, SourceFile | None] = field(default_factory=dict)

    def file(self, path: str) -> SourceFile | None:
        if path not in self.parsed:
            self.parsed[path] = SourceFile.read(path) if not _is_installed(path) else None
        return self.parsed[path]

    def locate(self, place: Place | None) -> AstRef | None:
        """None if the place is in a library, or no longer reads as it did."""
        if place is None or (file := self.file(place.file)) is None:
            return None
        if "\n".join(file.lines[place.line - 1 : place.end_line or place.line]) != place.source:
            return None
        node = file.node_at(place)
        return None if node is None else AstRef(file, node)

    @functools.cached_property
    def origin(self) -> AstRef | None:
        """The expression at fault. None where a library ran the op, since that line only calls it."""
        origin = self.finding.origin
        return self.locate(origin) if origin and origin.library is None else None

    def related(self, role: Role) -> list[AstRef | None]:
        return [self.locate(related) for related in self.finding.related if related.role == role]

    def step_at(self, node: ast.AST, *names: str) -> Step | None:
        """A recorded call of one of these ops by an expression: on the way to the origin, or else near it."""
        lineage = self.record.forward.lineage() if self.record.forward else []
        for step in (*reversed(lineage), *self.record.nearby):
            if step.name in names and (ref := self.locate_call(step)) and ref.node is node:
                return step if is_small(step) else None
        return None

    def locate_call(self, step: Step) -> AstRef | None:
        return None if step.call.site.library else self.locate(step.place)

    @functools.cached_property
    def trial(self) -> Trial:
        # A script that asks for a graph of its gradients will differentiate them.
        twice = self.origin is not None and "create_graph" in self.origin.file.names
        return Trial(self.record.gradient, max(self.record.order, 2 if twice else 1))

    @property
    def dtype(self) -> torch.dtype | None:
        """The narrowest floating-point type that the failing op worked in."""
        step = self.record.forward or self.record.culprit
        dtypes = [each.dtype for each in step.call.inputs() if is_float(each)] if step else []
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).tiny, default=None)

    @functools.cached_property
    def files(self) -> list[SourceFile]:
        """The user's files that the finding mentions, the origin's first."""
        finding = self.finding
        places = [
            finding.origin,
            *finding.related,
            *finding.spread,
            finding.symptom and finding.symptom.place,
        ]
        paths = dict.fromkeys(place.file for place in places if place)
        return [file for file in map(self.file, paths) if file]


def _is_installed(file: str) -> bool:
    """Such a file is never edited, even where --user-code counts its lines as the user's."""
    path = Path(file).resolve()
    in_packages = {"site-packages", "dist-packages", "transformers_modules"}.intersection(path.parts)
    folders = (Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib"))
    return bool(in_packages) or any(map(path.is_relative_to, folders))
