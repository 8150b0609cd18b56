"""The options that every entry point shares."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

from whynan.capsules.format import usable_directory

DEFAULT_EVIDENCE_BUDGET = 128 << 20


@dataclass(frozen=True)
class Settings:
    user_code: Iterable[str] = ()
    """Installed packages whose lines count as the user's own."""
    evidence_budget: int = DEFAULT_EVIDENCE_BUDGET
    """Bytes of recent operands to keep."""
    capsule: str | os.PathLike[str] | None = None
    whole_program: bool = False
    """Whether tracing begins before the program makes its first tensor."""

    def __post_init__(self) -> None:
        packages = (self.user_code,) if isinstance(self.user_code, str) else tuple(self.user_code)
        if not all(isinstance(package, str) for package in packages):
            raise TypeError(f"user_code takes package names, such as 'timm', not {packages!r}")
        if not isinstance(self.evidence_budget, int) or self.evidence_budget < 0:
            raise ValueError(f"evidence_budget is a number of bytes, not {self.evidence_budget!r}")
        object.__setattr__(self, "user_code", packages)
        if self.capsule is not None:
            object.__setattr__(self, "capsule", usable_directory(self.capsule))
