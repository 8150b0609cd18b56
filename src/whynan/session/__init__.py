"""The public `trace` and `check`, which join tracing, diagnosis and reporting."""

from whynan.session.checking import check
from whynan.session.traces import trace

__all__ = ["check", "trace"]
