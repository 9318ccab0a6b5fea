"""`@replaced_on_cuda`: a Triton kernel that runs in place of a PyTorch function, once it has matched that function.

The function stays the definition of the operation, and the CPU path. At the first call with each set of dtypes, widths
and options, both run on a small random input. A kernel that fails or differs is never used, and a warning names it.
"""

import functools
import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fivefold.kernels.compilation import enable_compilation, should_compile
from fivefold.kernels.fp8_tensor import Fp8Target, Fp8Tensor, make_slot

Launcher = Callable[..., Any]
"""Takes the definition's arguments. Returns `NotImplemented` for a case that its kernel does not cover."""

_EXAMPLE_ROW_COUNT = 144
_FP8_TOLERANCE = 4e-2
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2, torch.float8_e4m3fn: _FP8_TOLERANCE}


def should_use_triton(first_argument: Tensor) -> bool:
    return first_argument.is_cuda and should_compile(first_argument) and _supports_triton(first_argument.get_device())


@functools.cache
def _supports_triton(device_index: int) -> bool:
    return torch.cuda.get_device_capability(device_index) >= (8, 0)


def replaced_on_cuda[**P, R](
    launcher_path: str,
    row_arguments: Sequence[int] = (0,),
    make_example: Callable[..., tuple[Any, ...]] | None = None,
    normalize_result: Callable[[Any], Any] = lambda result: result,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`launcher_path` is `module.name` within `kernels.cuda`: a launcher, or a tuple of them in order of preference.

    `row_arguments` are the indices of the arguments that have one row for each token. The first argument is one.
    `make_example` turns a call's arguments into small ones, where cutting those rows is not enough.
    `normalize_result` makes results comparable, where more than one is correct.
    """

    def decorate(definition: Callable[P, R]) -> Callable[P, R]:
        launchers: dict[tuple[Any, ...], Launcher | None] = {}
        run_definition: Callable[..., R] = definition

        def make_arguments(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return make_example(*arguments) if make_example else make_random_rows(arguments, row_arguments)

        def launch(arguments: tuple[Any, ...]) -> Any:
            signature = _get_signature(arguments, row_arguments)
            if signature not in launchers:
                example = functools.partial(make_arguments, arguments)
                launchers[signature] = _select_launcher(launcher_path, definition, example, normalize_result)
            launcher = launchers[signature]
            return launcher(*arguments) if launcher else NotImplemented

        @functools.wraps(definition)
        def call(*arguments: Any) -> R:
            first = arguments[0]
            if not (should_use_triton(first) and first.numel()):
                return run_definition(*arguments)
            if first.is_cpu or first.get_device() == torch.cuda.current_device():
                result = launch(arguments)
            else:
                with torch.cuda.device(first.device):  # Triton launches on the current device
                    result = launch(arguments)
            return run_definition(*arguments) if result is NotImplemented else result

        return call  # type: ignore[return-value]

    return decorate


def _get_signature(arguments: tuple[Any, ...], row_arguments: Sequence[int]) -> tuple[Any, ...]:
    """What Triton compiles a separate binary for."""
    signature: list[Any] = [arguments[0].shape[0] % 16 == 0]
    for index, value in enumerate(arguments):
        if isinstance(value, Tensor):
            layout = (value.shape[1:], value.stride(-1) == 1) if index in row_arguments else value.ndim
            signature.append((value.dtype, layout))
        else:
            signature.append(value[1:] if isinstance(value, Fp8Target) else value)
    return tuple(signature)


def make_random_rows(arguments: tuple[Any, ...], row_arguments: Sequence[int]) -> tuple[Any, ...]:
    """The same each time. Row arguments keep their strides, and share a storage if the originals do."""
    row_count = len(arguments[0])
    row_count = min(row_count, _EXAMPLE_ROW_COUNT + row_count % 16)
    generator = torch.Generator(arguments[0].device).manual_seed(0)
    storages: dict[int, Tensor] = {}

    def make_random(like: Tensor, element_count: int) -> Tensor:
        return torch.randn(element_count, generator=generator, device=like.device).to(like.dtype)

    def make_argument(index: int, value: Any) -> Any:
        if isinstance(value, Fp8Target):
            return value._replace(slot=make_slot(value.slot.new_full((), 4.0)))
        if not isinstance(value, Tensor):
            return value
        if not value.is_floating_point():
            return value[:row_count] if index in row_arguments else value
        shape = (row_count, *value.shape[1:]) if index in row_arguments else value.shape
        if index not in row_arguments or value.stride(0) < value[0].numel():
            return make_random(value, torch.Size(shape).numel()).view(shape)
        address = value.untyped_storage().data_ptr()
        if address not in storages:
            storages[address] = make_random(value, (row_count + 1) * value.stride(0))
        return storages[address].as_strided(shape, value.stride(), value.storage_offset() % value.stride(0))

    return tuple(make_argument(index, value) for index, value in enumerate(arguments))


def _select_launcher(
    launcher_path: str,
    definition: Callable[..., Any],
    make_arguments: Callable[[], tuple[Any, ...]],
    normalize_result: Callable[[Any], Any],
) -> Launcher | None:
    module_name, name = launcher_path.split(".")
    candidates = getattr(importlib.import_module(f"fivefold.kernels.cuda.{module_name}"), name)

    def run(function: Callable[..., Any]) -> list[Any] | None:
        arguments = make_arguments()
        result = function(*arguments)
        if result is NotImplemented:
            return None
        slots = [value.slot for value in arguments if isinstance(value, Fp8Target)]
        return [*_flatten(normalize_result(result)), *slots]

    with torch.no_grad(), enable_compilation(False):
        dtypes = [value.dtype if isinstance(value, Tensor) else value for value in make_arguments()]
        tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in dtypes if isinstance(dtype, torch.dtype))
        expected = run(definition)
        assert expected is not None
        for candidate in candidates if isinstance(candidates, tuple) else (candidates,):
            try:
                actual = run(candidate)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton's compiler and driver have no common error type
                mismatch: str | None = f"{type(error).__name__}: {str(error).strip()[-300:]}"
                continue
            if actual is None:
                return None
            mismatch = _find_mismatch(actual, expected, tolerance)
            if mismatch is None:
                return candidate
    message = (
        f"The Triton kernel {launcher_path} failed its check ({mismatch}), so its PyTorch definition runs instead."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return None


def _flatten(result: Any) -> Iterator[Any]:
    if isinstance(result, tuple | list) and not isinstance(result, Fp8Tensor):
        for item in result:
            yield from _flatten(item)
    elif result is not None:
        yield result


def _find_mismatch(actual_results: list[Any], expected_results: list[Any], tolerance: float) -> str | None:
    for index, (actual, expected) in enumerate(zip(actual_results, expected_results, strict=True)):
        allowed = tolerance
        if isinstance(actual, Fp8Tensor):
            if not actual.has_equal_layouts():
                return f"the two fp8 layouts of result {index} hold different bytes"
            allowed = _FP8_TOLERANCE
            actual = actual.dequantize()
            expected = expected.dequantize()
        actual = actual.double()
        expected = expected.double()
        if actual.shape != expected.shape:  # partial sums over rows
            actual = actual.sum(0)
            expected = expected.sum(0)
        error = float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
        if not error <= allowed:
            return f"result {index} has a relative error of {error:.2g}, above {allowed:g}"
    return None
