"""The error metrics of the tests and of `verify` reject values that are not finite, wherever they occur."""

import math

import pytest
import torch
from tolerances import find_mismatched_tensors, get_max_error

import fivefold
from fivefold.tools.verification import compute_relative_errors
from fivefold.training.results import VerificationResult
from fivefold.utils.errors import UserError

NON_FINITE_VALUES = [math.nan, math.inf]


def make_tensors(last_value):
    return {"first": torch.ones(2), "last": torch.tensor([0.0, last_value])}


@pytest.mark.parametrize("errors", [[math.nan, 0.0], [0.0, math.nan]])
def test_max_error_keeps_nan(errors):
    assert get_max_error(errors) == math.inf


@pytest.mark.parametrize("value", NON_FINITE_VALUES)
def test_non_finite_tensor_exceeds_the_tolerance(value):
    assert find_mismatched_tensors(make_tensors(value), make_tensors(0.0), 1e-5) == {"last": math.inf}
    with pytest.raises(AssertionError, match="not finite"):
        find_mismatched_tensors(make_tensors(0.0), make_tensors(value), 1e-5)


@pytest.mark.parametrize("value", NON_FINITE_VALUES)
def test_verification_fails_on_a_non_finite_gradient(value):
    for actual, expected in [(value, 0.0), (0.0, value), (value, value)]:
        errors = compute_relative_errors(make_tensors(actual), make_tensors(expected))
        assert errors["last"] == math.inf
        assert not VerificationResult("dp=2", errors, 1e-5, False).passed


@pytest.mark.parametrize("tolerance", [*NON_FINITE_VALUES, -1.0])
def test_verify_rejects_an_invalid_tolerance(tolerance):
    with pytest.raises(UserError, match="tolerance must be finite"):
        fivefold.verify({}, tolerance=tolerance)
