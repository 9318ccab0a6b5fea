"""Initializes a module that was built on the meta device, one unit at a time."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fivefold.utils.errors import UserError

InitFunction = Callable[[nn.Module], object]
"""Called as by `Module.apply`: on children before their parent."""
_UNINITIALIZED_BYTE = 0xA5


def make_placeholder(template: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor with the shape of `template` and one element of storage. Reads give NaN, and writes raise."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(template.shape)


def replace_meta_parameters(module: nn.Module, device: torch.device) -> dict[Tensor, nn.Parameter]:
    """Replace meta parameters with placeholders, since a parameter cannot change device type. Return {old: new}."""
    replacements: dict[Tensor, nn.Parameter] = {}
    for child in module.modules():
        for name, parameter in list(child.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter.is_meta and parameter not in replacements:
                replacements[parameter] = nn.Parameter(
                    make_placeholder(parameter, parameter.dtype, device), parameter.requires_grad
                )
            if parameter.is_meta:
                setattr(child, name, replacements[parameter])
    return replacements


class MetaInitializer:
    """Initial values depend only on `seed` and the module. The user's random number generator state is preserved."""

    def __init__(self, module: nn.Module, seed: int, init_function: InitFunction | None) -> None:
        self._module = module
        self._seed = seed
        self._init_function = init_function
        self._tensor_entries = [
            (tensor_dict, key, tensor)
            for child in module.modules()
            for tensor_dict in (child._parameters, child._buffers)
            for key, tensor in tensor_dict.items()
            if tensor is not None
        ]
        self._names = {t: name for name, t in (*module.named_buffers(), *module.named_parameters())}
        self._init_weights_owners = {
            child: model for model in module.modules() if hasattr(model, "_init_weights") for child in model.modules()
        }

    def fill_buffers(self, device: torch.device, loaded_buffers: Collection[Tensor]) -> None:
        """Materialize meta buffers on `device`. `loaded_buffers` are allocated but not initialized."""
        meta_buffers = [buffer for buffer in self._module.buffers() if buffer.is_meta and buffer not in loaded_buffers]
        values_by_tensor = self.compute_initial_values(meta_buffers)
        values_by_tensor |= {buffer: _make_sentinel_tensor(buffer) for buffer in loaded_buffers if buffer.is_meta}
        values_by_tensor = {buffer: values.to(device, buffer.dtype) for buffer, values in values_by_tensor.items()}
        self._tensor_entries = [
            (tensor_dict, key, values_by_tensor.get(tensor, tensor))
            for tensor_dict, key, tensor in self._tensor_entries
        ]
        for tensor_dict, key, tensor in self._tensor_entries:
            tensor_dict[key] = tensor  # type: ignore[assignment]

    def compute_initial_values(self, tensors: Collection[Tensor]) -> dict[Tensor, Tensor]:
        """Return the initial values of `tensors` in host memory. Floating-point values are fp32."""
        if not tensors:
            return {}
        values_by_tensor = {tensor: _make_sentinel_tensor(tensor) for tensor in tensors}
        first_name = self._names[next(iter(tensors))]
        seed_hash = hashlib.blake2b(f"{self._seed} {first_name}".encode(), digest_size=8)
        with (
            self._substitute_tensors(values_by_tensor),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
        ):
            torch.default_generator.manual_seed(int.from_bytes(seed_hash.digest()))
            self._initialize_module(self._module)
            for tensor_dict, key, tensor in self._tensor_entries:
                if tensor in values_by_tensor:
                    values_by_tensor[tensor] = tensor_dict[key].detach()  # type: ignore[union-attr]
        for tensor, values in values_by_tensor.items():
            if _contains_sentinel(values):
                raise UserError(
                    f"{self._names[tensor]} is on the meta device, and no reset_parameters() initializes it. "
                    "Pass init=, a function that fills one module as for Module.apply, or build it on the CPU"
                )
        return values_by_tensor

    @contextmanager
    def _substitute_tensors(self, values_by_tensor: dict[Tensor, Tensor]) -> Iterator[None]:
        """Temporarily install `values_by_tensor` in the module, and replace every other tensor with a meta tensor.

        A parent's initializer may also write to its children, which is a no-op on the meta device.
        """
        substitutes: dict[Tensor, Any] = {}
        try:
            for tensor_dict, key, tensor in self._tensor_entries:
                if tensor not in substitutes:
                    if tensor in values_by_tensor:
                        data = values_by_tensor[tensor]
                    else:
                        data = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                    substitutes[tensor] = nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data
                tensor_dict[key] = substitutes[tensor]
            yield
        finally:
            for tensor_dict, key, tensor in self._tensor_entries:
                tensor_dict[key] = tensor  # type: ignore[assignment]

    def _initialize_module(self, module: nn.Module) -> bool:
        """Initialize `module`, children first. Return whether it contains any non-meta tensor."""
        child_results = [self._initialize_module(child) for child in module.children()]
        if not any(child_results) and all(t.is_meta for t in (*module.parameters(False), *module.buffers(False))):
            return False
        reset_parameters = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        if reset_parameters:
            reset_parameters()
        if module in self._init_weights_owners:  # the transformers convention, which many other models follow
            self._init_weights_owners[module]._init_weights(module)  # type: ignore[operator]
        if self._init_function:
            self._init_function(module)
        return True


def _make_sentinel_tensor(template: Tensor) -> Tensor:
    """Return a tensor of NaN or, for integer dtypes, of a bit pattern that no initializer is expected to produce."""
    if template.is_floating_point():
        return torch.full(template.shape, torch.nan, dtype=torch.float32, device="cpu")
    sentinel_bytes = torch.full(
        (template.numel() * template.element_size(),), _UNINITIALIZED_BYTE, dtype=torch.uint8, device="cpu"
    )
    return sentinel_bytes.view(template.dtype).view(template.shape)


def _contains_sentinel(values: Tensor) -> bool:
    if values.is_meta or values.is_floating_point():
        return values.is_meta or bool(values.isnan().any())
    return bool(
        (values.reshape(-1).view(torch.uint8).view(-1, values.element_size()) == _UNINITIALIZED_BYTE).all(1).any()
    )
