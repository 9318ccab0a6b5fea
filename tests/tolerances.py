import math

from fivefold.tools.verification import compute_relative_errors

ROUNDING = 2.0**-23


def get_max_error(errors):
    """The maximum of `errors`, with NaN counted as infinity. The built-in `max` drops a NaN that is not first."""
    return max(math.inf if math.isnan(error) else error for error in errors)


def find_mismatched_tensors(actual, expected, tolerance):
    """Return {name: relative error} for the tensors whose error exceeds `tolerance`.

    With a span head, some gradients are sums that cancel to zero. A tensor is ignored if its actual and expected
    norms are both below `ROUNDING` times the largest expected norm.
    """
    max_norm = max(tensor.norm() for tensor in expected.values())
    assert all(tensor.isfinite().all() for tensor in expected.values()), "an expected tensor is not finite"
    threshold = ROUNDING * max_norm
    near_zero_names = {
        name for name in expected if actual[name].norm() < threshold and expected[name].norm() < threshold
    }
    return {
        name: error
        for name, error in compute_relative_errors(actual, expected).items()
        if not error <= tolerance and name not in near_zero_names
    }
