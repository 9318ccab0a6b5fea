"""`@fuse_kernel`: a function that `torch.compile` turns into one kernel, when that is asked for or worth it."""

import functools
import os
import shutil
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fivefold.kernels.direct_call import DirectCallCache
from fivefold.kernels.tile_sizes import MIN_COMPILE_ELEMENTS

compilation_enabled = ContextVar[bool | None]("compilation_enabled", default=None)
_CPU_OPTIONS: dict[str, Any] = {
    "cpp.dynamic_threads": True,  # one binary serves every size, so its first call must not decide against threads
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-adds
    "realize_opcount_threshold": 200,  # a long expression stays in registers
    "size_asserts": False,
    # Skips Inductor's 10 s of test compilations: torch has already detected the instruction set.
    "cpp.vec_isa_ok": torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") or None,
}


def find_missing_toolchain(device: torch.device) -> str | None:
    """The name of a missing Inductor prerequisite, or None."""
    # Triton builds its launcher in C.
    variable, names = ("CXX", ["g++", "clang++"]) if device.type == "cpu" else ("CC", ["gcc", "clang"])
    if not any(map(shutil.which, [os.environ[variable]] if variable in os.environ else names)):
        return "a C++ compiler"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's header files"
    if device.type == "cuda" and not find_spec("triton"):
        return "Triton"
    return None


def format_toolchain_warning(missing: str) -> str:
    return f"This machine lacks {missing}, so the kernels run uncompiled: the same results, more slowly."


@functools.cache
def can_compile(device: torch.device) -> bool:
    if device.type not in ("cpu", "cuda"):
        return False
    if missing := find_missing_toolchain(device):
        warnings.warn(format_toolchain_warning(missing), stacklevel=1)
    return not missing


@contextmanager
def enable_compilation(enabled: bool = True) -> Iterator[None]:
    """Outside this context, as in a user's backward call, a kernel is compiled if its first argument is large."""
    token = compilation_enabled.set(enabled)
    try:
        yield
    finally:
        compilation_enabled.reset(token)


def should_compile(first_argument: Tensor) -> bool:
    enabled = compilation_enabled.get()
    if enabled is None:
        return first_argument.numel() >= MIN_COMPILE_ELEMENTS and can_compile(first_argument.device)
    return enabled


def fuse_kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Arguments are positional, and the first is a tensor. The call is not differentiable.

    It raises if grad mode is enabled and an argument requires grad. Call it from a `torch.autograd.Function`.
    """
    return _make_fused(function, compiles_on_cpu=True)


def fuse_kernel_on_cuda[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`fuse_kernel`, for a function that costs a GPU many launches, and a CPU less time than compiling it would."""
    return _make_fused(function, compiles_on_cpu=False)


def _check_no_gradient_is_required(function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    for index, value in enumerate(arguments):
        if isinstance(value, Tensor) and value.requires_grad:
            raise RuntimeError(
                f"@fuse_kernel function {function.__qualname__} is not differentiable, "
                f"but argument {index} requires grad: "
                "call it from a torch.autograd.Function, under torch.no_grad(), or on detached tensors"
            )


def fused_with_many_inputs[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`fuse_kernel`, for intermediate values that read over four tensors, which CPU Inductor would materialize."""
    cpu_options = _CPU_OPTIONS | {"realize_reads_threshold": 16, "realize_acc_reads_threshold": 16}
    return _make_fused(function, compiles_on_cpu=True, cpu_options=cpu_options)


def _make_fused[**P, R](
    function: Callable[P, R], compiles_on_cpu: bool, cpu_options: dict[str, Any] = _CPU_OPTIONS
) -> Callable[P, R]:
    cpu_cache = DirectCallCache(function, dynamic=True, options=cpu_options)
    cuda_cache = DirectCallCache(function, dynamic=None, options={})  # Triton's tiling gains from static sizes
    eager_function: Callable[..., R] = function

    @functools.wraps(function)
    def call(*arguments: Any) -> R:
        if is_grad_enabled():
            _check_no_gradient_is_required(function, arguments)
        on_cpu = arguments[0].is_cpu
        enabled = compilation_enabled.get()
        if enabled is None:
            enabled = should_compile(arguments[0]) if compiles_on_cpu or not on_cpu else False
        if enabled and (compiles_on_cpu or not on_cpu):
            return (cpu_cache if on_cpu else cuda_cache).call(arguments)
        return eager_function(*[value.detach() if isinstance(value, Tensor) else value for value in arguments])

    return call  # type: ignore[return-value]
