"""Small failing scripts, run under the tracer in this process."""

import contextlib
import linecache
import textwrap
import warnings

import torch

import whynan

HEADER = """\
import math
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
def leaf(*values, **options):
    return torch.tensor(values, requires_grad=True, **options)
"""


def write_script(folder, body, name="train.py"):
    path = folder / name
    path.write_text(HEADER + textwrap.dedent(body).strip() + "\n", "utf-8")
    return path


def findings_of(path, **options):
    """The findings of one traced run. The script's own exception passes through only if there is none."""
    linecache.checkcache(str(path))
    code = compile(path.read_bytes(), str(path), "exec")
    trace = whynan.trace(**options)
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        try:
            with contextlib.suppress(whynan.NonFiniteError), trace:
                exec(code, {"__name__": "__main__"})
        except (RuntimeError, ValueError):
            if not trace.findings:
                raise
    return list(trace.findings)
