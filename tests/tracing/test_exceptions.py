"""An exception is tied to a bad value only if the failing op refused it, or the raising code tested it."""

import math

import pytest
import torch
from traced_runs import diagnose, leaf

import whynan


def made():
    return torch.tensor([0.5, -1.0]).sqrt()  # origin


def by_a_variable(x):
    is_sound = bool((x > 0).all())
    if not is_sound:
        raise KeyError("oops")


def by_a_number(x):
    total = x.sum().item()
    assert math.isfinite(total), "stop"


def by_a_helper(x):
    def is_sound():
        return bool(x.isfinite().all())

    if not is_sound():
        raise LookupError


def about_something_else(x):
    x.nan_to_num().sum().item()
    raise ValueError("batch_size must be positive and finite")


def after_a_test_that_was_survived(x, size=0):
    count = x.isnan().sum().item()
    if size < 1:
        raise ValueError(f"size must be positive, not nan; {count} were missing")


def by_a_wrong_shape(x):
    x @ torch.ones(3)


def by_a_wrong_index(x):
    x[torch.tensor([7])]


@pytest.mark.parametrize("use", [by_a_variable, by_a_number, by_a_helper])
def test_an_exception_that_a_test_led_to_is_explained_whatever_it_says(use):
    assert diagnose(lambda: use(made())).symptom.kind == "exception"


@pytest.mark.parametrize(
    "use", [about_something_else, after_a_test_that_was_survived, by_a_wrong_shape, by_a_wrong_index]
)
def test_any_other_exception_stays_the_programs_own(use):
    with pytest.raises((ValueError, RuntimeError, IndexError)) as raised, whynan.trace():
        use(made())
    assert not isinstance(raised.value, whynan.NonFiniteError)


def kernel(*points):
    x = torch.tensor(points)
    return (-((x[:, None] - x) ** 2)).exp()


def finding_of(factorize, matrix, error=torch.linalg.LinAlgError):
    with pytest.raises(error) as raised, whynan.trace() as session:
        factorize(matrix)
    assert not isinstance(raised.value, whynan.NonFiniteError)
    (finding,) = session.findings
    return finding


def test_a_failed_cholesky_names_the_matrix_its_equal_rows_and_its_spectrum():
    def factorize(covariances):
        return torch.linalg.cholesky(covariances)

    finding = finding_of(factorize, torch.stack([kernel(0.0, 1.0, 2.0), kernel(0.0, 0.0, 2.0)]))
    assert (
        "Matrix [1] of covariances" in finding.explanation and "Rows 0 and 1 are equal" in finding.explanation
    )
    assert (
        "smallest eigenvalue" in finding.explanation and "float64, this matrix fails" in finding.explanation
    )
    assert "torch.eye" in finding.fix.edits[0].text


def test_an_indefinite_matrix_gets_no_jitter():
    finding = finding_of(lambda matrix: torch.linalg.cholesky(matrix), leaf([1.0, 2.0], [2.0, 1.0]))
    assert "smallest eigenvalue is -1" in finding.explanation and not finding.fix.edits


def test_it_says_when_float64_passes():
    matrix = torch.tensor([[3.0, 1.0], [1.0, 0.33333334]])
    assert "float64, this matrix passes" in finding_of(torch.linalg.inv, matrix).explanation


def test_a_distribution_that_refuses_its_covariance_is_explained_too():
    def validate(covariance):
        torch.distributions.MultivariateNormal(torch.zeros(3), covariance, validate_args=True)

    assert "Rows 0 and 1 are equal" in finding_of(validate, kernel(0.0, 0.0, 2.0), ValueError).explanation


def test_a_factorization_that_fails_quietly_is_blamed_for_the_nan_after_it():
    def program():
        factor, _ = torch.linalg.cholesky_ex(kernel(0.0, 0.0, 2.0))
        whynan.check(factor.diagonal().log())  # origin

    finding = diagnose(program)
    assert "Rows 0 and 1 are equal" in finding.explanation and "clamp" not in str(finding)
