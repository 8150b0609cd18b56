"""The options of every entry point, and their validation."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

from whynan.capsules.format import usable_directory
from whynan.recording.writers import Writer

DEFAULT_EVIDENCE_BUDGET = 128 << 20
OnFailure = Literal["raise", "warn", "skip", "pdb"]


class WatchKeywords(TypedDict, total=False):
    """The keywords that `guard`, `watch` and the callbacks take. docs/watching.md describes them."""

    on_failure: Literal["raise", "skip", "pdb"]
    max_skips: int
    skip_spikes: bool
    writer: Writer | None
    user_code: Iterable[str]
    evidence_budget: int
    capsule: str | os.PathLike[str] | None
    capsule_weights: bool


@dataclass(frozen=True, kw_only=True)
class Options:
    on_failure: OnFailure = "raise"
    lets_program_handle: bool = False
    """Whether a bad value that the program may test and discard is held back. See `handling.py`."""
    max_skips: int = 10
    skip_spikes: bool = False
    writer: Writer | None = None
    user_code: tuple[str, ...] = ()
    """Installed packages whose lines count as the user's own."""
    evidence_budget: int = DEFAULT_EVIDENCE_BUDGET
    """Bytes of recent operands to keep."""
    capsule: Path | None = None
    capsule_weights: bool = False
    whole_program: bool = False
    """Whether tracing begins before the program makes its first tensor."""
    from_command_line: bool = False
    """Whether these came from `whynan run`, so that advice should spell them as flags."""
    program: str = ""
    """Under `whynan run`, the end of its command line, from the script on."""
    trace_from: int | None = None
    """Under `whynan run --watch`, the step from which every op is traced."""

    @classmethod
    def for_tracing(cls, **given: Any) -> Options:
        return cls._checked("warn", given)

    @classmethod
    def for_watching(cls, **given: Any) -> Options:
        if unknown := sorted(given.keys() - WatchKeywords.__optional_keys__):
            known = ", ".join(WatchKeywords.__annotations__)
            raise TypeError(f"unknown option {unknown[0]!r}; the options are {known}")
        return cls._checked("skip", given)

    @classmethod
    def _checked(cls, way_to_go_on: OnFailure, given: dict[str, Any]) -> Options:
        """Return the user's options, or raise an error that names the wrong one."""
        packages, capsule = given.pop("user_code", ()), given.pop("capsule", None)
        options = cls(
            user_code=(packages,) if isinstance(packages, str) else tuple(packages),
            capsule=None if capsule is None else usable_directory(capsule),
            **given,
        )
        if options.on_failure not in ("raise", way_to_go_on, "pdb"):
            raise ValueError(
                f"on_failure must be 'raise', {way_to_go_on!r} or 'pdb', not {options.on_failure!r}"
            )
        if type(options.max_skips) is not int or options.max_skips < 0:
            raise ValueError(f"max_skips must be a whole number, 0 or more, not {options.max_skips!r}")
        if not isinstance(options.skip_spikes, bool):
            raise TypeError(f"skip_spikes must be True or False, not {options.skip_spikes!r}")
        if not ((writer := options.writer) is None or callable(writer) or hasattr(writer, "add_scalar")):
            raise TypeError(f"writer must have add_scalar or be a function; got {type(writer).__name__}")
        if not all(isinstance(package, str) for package in options.user_code):
            raise TypeError(f"user_code takes package names, such as 'timm', not {options.user_code!r}")
        if not isinstance(options.evidence_budget, int) or options.evidence_budget < 0:
            raise ValueError(f"evidence_budget is a number of bytes, not {options.evidence_budget!r}")
        if options.capsule_weights and options.capsule is None:
            raise ValueError("capsule_weights needs a capsule to put them in: pass capsule=FOLDER too")
        return options
