"""Calling `whynan.probe`. Tests mark the lines that they expect with comments."""

import pytest
import torch

import whynan

AMPLE = 60
"""Seconds. A search ends soon after a hit, so this only keeps a busy machine from cutting it short."""


def hit(function, inputs, ranges=None, **options):
    with pytest.raises(whynan.NonFiniteError) as caught:
        whynan.probe(function, inputs, ranges=ranges, **{"seconds": AMPLE, **options})
    return caught.value


def no_hit(function, inputs, ranges=None, **options):
    return whynan.probe(function, inputs, ranges=ranges, **{"seconds": 2, **options})


def rand(*shape, low=0.25, high=0.75, grad=True, dtype=torch.float32):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return (low + (high - low) * values).to(dtype).requires_grad_(grad)


def report(error):
    return " ".join(str(error).split())
