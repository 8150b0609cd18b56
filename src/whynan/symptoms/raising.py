"""The code that raised an exception, and which of the program's tests it depends on."""

from __future__ import annotations

from types import CodeType, TracebackType

from whynan.frames import LIBRARY, USER, UserCode, place_at
from whynan.graph.sites import Site
from whynan.symptoms import policy
from whynan.symptoms.python_tests import is_explicit_raise, reaches


class Raising:
    def __init__(self, error: BaseException, user_code: UserCode) -> None:
        self._is_about_values = policy.is_about_values(error)
        self._entries: list[TracebackType] = []
        """Those of the user's frames and of libraries, outermost first."""
        entry = error.__traceback__
        while entry is not None:
            if user_code.kind(entry.tb_frame) in (USER, LIBRARY):
                self._entries.append(entry)
            entry = entry.tb_next

    def is_at(self, site: Site) -> bool:
        """Return whether the exception came out of the very expression that ran an op."""
        code, offset = _innermost(site)
        last = self._entries[-1] if self._entries else None
        return code is None or (last is not None and last.tb_frame.f_code is code and last.tb_lasti == offset)

    def depends_on(self, site: Site) -> bool:
        """Return whether what an op gave to Python can be the reason for the exception.

        That is so inside one call of torch, and where the statement that raised, or a condition around it,
        reads the value. A value that is passed on to another function cannot be followed there, so
        then the message must speak of values too.
        """
        if self.is_at(site):
            return True
        code, offset = _innermost(site)
        assert code is not None
        for entry in reversed(self._entries):
            raised = place_at(entry.tb_frame.f_code, entry.tb_lasti)
            reads = [place_at(code, offset)] if entry.tb_frame.f_code is code else []
            reads += (
                [place_at(*site.caller)] if site.caller and entry.tb_frame.f_code is site.caller[0] else []
            )
            if reads:
                is_raised_here = entry is self._entries[-1] and is_explicit_raise(raised)
                return reaches(reads[0], raised) and (is_raised_here or self._is_about_values)
        return False


def _innermost(site: Site) -> tuple[CodeType | None, int]:
    return site.library or (site.code, site.offset)
