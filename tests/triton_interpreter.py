"""Runs the Triton kernels on CPU tensors, in Triton's interpreter. Results are correct in fp32 and fp16, not bf16."""

import functools
import inspect

import numpy as np
import torch

from fivefold.kernels import compilation, triton_dispatch

FP8_DTYPES = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


@functools.cache
def get_builtin_names(namespace):
    from triton.language.core import is_builtin

    return [name for name, _ in inspect.getmembers(namespace, is_builtin)]


def cache_builtin_names(monkeypatch):
    """The interpreter otherwise lists all of `triton.language` at each device function call: a third of its time."""
    from triton.language.core import is_builtin
    from triton.runtime import interpreter

    def patch_builtins(namespace, *arguments):
        for name in get_builtin_names(namespace):
            member = getattr(namespace, name)
            if is_builtin(member):
                interpreter._patch_attr(namespace, name, member, *arguments)

    monkeypatch.setattr(interpreter, "_patch_builtin", patch_builtins)


def use_triton_on_cpu(monkeypatch):
    """Dispatch to Triton except under `enable_compilation(False)`. Inductor runs only if compilation is enabled."""
    from triton.runtime import interpreter

    cache_builtin_names(monkeypatch)
    convert_float = interpreter._convert_float

    def convert_fp8_with_torch(values, input_dtype, output_dtype, rounding_mode):
        """The interpreter's own conversion misrounds 2.6% of values."""
        if output_dtype.name in FP8_DTYPES:
            return torch.from_numpy(np.array(values)).to(FP8_DTYPES[output_dtype.name]).view(torch.uint8).numpy()
        if input_dtype.name in FP8_DTYPES:
            decoded = torch.from_numpy(np.array(values).view(np.uint8)).view(FP8_DTYPES[input_dtype.name])
            return decoded.float().numpy().astype(interpreter._get_np_dtype(output_dtype))
        return convert_float(values, input_dtype, output_dtype, rounding_mode)

    monkeypatch.setattr(interpreter, "_convert_float", convert_fp8_with_torch)
    monkeypatch.setattr(
        triton_dispatch, "should_use_triton", lambda _: compilation.compilation_enabled.get() is not False
    )
    monkeypatch.setattr(compilation, "MIN_COMPILE_ELEMENTS", float("inf"))
