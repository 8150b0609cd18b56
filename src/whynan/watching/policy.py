"""What the user asked `guard` or `watch` to do about a failed step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Literal, TypedDict, Unpack, get_args

from whynan.recording.recorder import Sink
from whynan.session.settings import Settings

OnFailure = Literal["raise", "skip", "pdb"]


class Options(TypedDict, total=False):
    """The keywords that `guard`, `watch` and the callbacks share. docs/watching.md describes them."""

    on_failure: OnFailure
    max_skips: int
    writer: Sink | None
    user_code: Sequence[str]
    evidence_budget: int
    capsule: str | PathLike[str] | None
    capsule_weights: bool


@dataclass(frozen=True)
class Policy:
    settings: Settings
    on_failure: OnFailure
    max_skips: int
    writer: Sink | None
    capsule_weights: bool

    @classmethod
    def of(cls, **options: Unpack[Options]) -> Policy:
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            raise TypeError(
                f"unknown option {unknown[0]!r}; the options are {', '.join(Options.__annotations__)}"
            )
        on_failure, max_skips = options.get("on_failure", "raise"), options.get("max_skips", 10)
        if on_failure not in get_args(OnFailure):
            raise ValueError(f"on_failure must be 'raise', 'skip' or 'pdb', not {on_failure!r}")
        if type(max_skips) is not int or max_skips < 0:
            raise ValueError(f"max_skips must be a whole number, 0 or more, not {max_skips!r}")
        writer = options.get("writer")
        if not (writer is None or callable(writer) or hasattr(writer, "add_scalar")):
            raise TypeError(f"writer must have add_scalar or be a function; got {type(writer).__name__}")
        capsule_weights = options.get("capsule_weights", False)
        if capsule_weights and options.get("capsule") is None:
            raise ValueError("capsule_weights needs a capsule to put them in: pass capsule=FOLDER too")
        given = {name: value for name, value in options.items() if name in Settings.__dataclass_fields__}
        return cls(Settings(**given), on_failure, max_skips, writer, capsule_weights)  # type: ignore[arg-type]
