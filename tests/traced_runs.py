"""Running a function under `whynan.trace`. Tests mark the lines that they expect with comments."""

import contextlib

import pytest
import torch

import whynan


def failure(program, **options):
    """The error that stops `program`."""
    torch.manual_seed(0)
    with pytest.raises(whynan.NonFiniteError) as caught, whynan.trace(**options):
        program()
    return caught.value


def diagnose(program, **options):
    """The first finding of `program`, which must be on a line marked `# origin`."""
    finding = failure(program, **options).finding
    assert mark(finding.origin) == "origin", str(finding)
    return finding


def remarks(program):
    """The findings of a program that is not stopped."""
    torch.manual_seed(0)
    with whynan.trace() as session:
        program()
    return session.findings


def assert_unchanged(program):
    """`program` raises no alarm, and returns the same bits and random state with and without tracing."""
    torch.manual_seed(0)
    plain = program(), torch.get_rng_state()
    traced = []
    assert remarks(lambda: traced.extend([program(), torch.get_rng_state()])) == []
    torch.testing.assert_close(tuple(traced), plain, rtol=0, atol=0, equal_nan=True)


def mark(place):
    return place and place.source.splitlines()[0].partition("# ")[2]


def related(finding):
    """The finding's other places, by their marks."""
    return {mark(place): place for place in finding.related}


def leaf(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


@contextlib.contextmanager
def nan_in_fresh_memory():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
