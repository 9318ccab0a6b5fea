"""Compiled functions called without Dynamo. Recording a call uses private Inductor APIs."""

import torch

from fivefold.kernels import exponential, matmul
from fivefold.kernels.compilation import enable_compilation
from fivefold.kernels.direct_call import DirectCallCache


def test_only_the_first_call_of_a_signature_goes_through_dynamo(monkeypatch):
    dynamo_calls = []
    call_dynamo = DirectCallCache._call_dynamo
    monkeypatch.setattr(DirectCallCache, "_call_dynamo", lambda *args: dynamo_calls.append(1) or call_dynamo(*args))
    torch.manual_seed(0)
    for row_count in (53, 53, 59, 53, 59):
        x, term = torch.randn(2, row_count, 23).bfloat16()
        factors, total = torch.randn(row_count, 1), torch.randn(row_count, 23)
        expected_total = total + term
        with enable_compilation():
            assert torch.equal(exponential.scale_rows(x, factors), (x * factors).bfloat16())
            matmul.accumulate_into(total, term, False)
        assert torch.equal(total, expected_total)
    assert len(dynamo_calls) == 2 * 2
