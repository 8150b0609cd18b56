"""A kernel that is no op, such as one in Triton, fills memory from `torch.empty` unseen."""

import ctypes

import pytest
import torch
from traced_runs import diagnose, failure, leaf, nan_in_fresh_memory, related

import whynan


def raw_copy(source):
    result = torch.empty_like(source)  # allocation
    ctypes.memmove(result.data_ptr(), source.data_ptr(), source.nbytes)
    return result


@pytest.mark.parametrize(
    "use",
    [lambda y: (y * leaf(1.0, 1.0)).sum().backward(), lambda y: whynan.check(y.add_(1)), whynan.check],
    ids=["read", "changed in place", "checked"],
)
@pytest.mark.parametrize("kernels", [1, 2])
def test_a_nan_that_passes_through_blames_no_line_and_names_its_likely_source(use, kernels):
    def program():
        y = x = torch.tensor([1.0, -7.0 - kernels]).log() + torch.rand(2)  # source
        for _ in range(kernels):
            y = raw_copy(y)
        use(y)
        return x

    finding = failure(program).finding
    assert (finding.origin, finding.cause, finding.fix.edits) == (None, None, ())
    assert related(finding)["source"].mechanism == "possibly"
    assert related(finding)["allocation"].mechanism == "allocation"


def test_a_kernels_finite_result_is_not_taken_for_garbage():
    def program():
        whynan.check(raw_copy(torch.rand(3) + 200).exp())  # origin

    assert diagnose(program).cause == "overflow"


def test_memory_that_nothing_writes_is_still_blamed():
    def program():
        with nan_in_fresh_memory():
            whynan.check(torch.empty(3) * 2)  # origin

    assert diagnose(program).cause == "uninitialized"
