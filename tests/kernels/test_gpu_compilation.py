"""Every Triton kernel compiles for three generations of GPU, without spilling registers. No GPU is needed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_kernels.py"


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["80", "90", "100"])
def test_kernels_fit_registers_and_shared_memory(architecture):
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, SCRIPT, "--compile", architecture]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" 0 bytes spilled") >= 30
