"""The session of a run, and the public `trace` and `check`, which join the packages below."""

from whynan.session.checking import check
from whynan.session.traces import trace

__all__ = ["check", "trace"]
