"""`whynan.probe`: searching for an input on which a function gives NaN or Inf."""

from whynan.probing.probes import probe

__all__ = ["probe"]
