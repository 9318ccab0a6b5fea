"""`deepspeed.zero`: constructs a model larger than host memory, and gathers its parameters under stage 3."""

import enum
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fivefold.deepspeed.comm import init_distributed
from fivefold.distributed.mesh import MeshAxis
from fivefold.distributed.module_sharding.module_state import get_module_state
from fivefold.distributed.object_collectives import broadcast_tensor
from fivefold.utils.errors import UserError

_MIN_FILE_BACKED_BYTES = 2**22


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3

    def __eq__(self, other: object) -> bool:
        """Compares by name, since a script may have imported DeepSpeed's enum."""
        return getattr(other, "name", None) == self.name

    def __hash__(self) -> int:
        return hash(self.name)


class Init(ExitStack):
    """Backs parameters created inside the block with memory-mapped temporary files, paged on demand.

    So the model need not fit in memory, and its initialization code runs unchanged. `initialize` then shards it.
    """

    def __init__(self, module: nn.Module | None = None, *_: Any, enabled: bool = True, **options: Any) -> None:
        super().__init__()
        if options.get("mpu") is not None:
            raise UserError("zero.Init with mpu needs DeepSpeed's model parallelism, which fivefold does not have")
        self._enabled = enabled
        if enabled:
            init_distributed()
        if enabled and module is not None:
            for parameter in module.parameters():
                _move_to_file(None, "", parameter)

    def __enter__(self) -> "Init":
        if self._enabled:
            self.callback(nn.modules.module.register_module_parameter_registration_hook(_move_to_file).remove)
        return self


def _move_to_file(_: object, name: str, parameter: nn.Parameter | None) -> None:
    is_dense_cpu_parameter = type(parameter) is nn.Parameter and parameter.is_cpu and parameter.layout == torch.strided
    if (
        parameter is None
        or not is_dense_cpu_parameter
        or parameter.nbytes < _MIN_FILE_BACKED_BYTES
        or not parameter.untyped_storage().resizable()
    ):
        return
    try:
        with tempfile.NamedTemporaryFile(prefix="fivefold-") as file:  # the mapping survives the unlink
            if hasattr(os, "posix_fallocate"):  # otherwise a full disk kills the process with SIGBUS
                os.posix_fallocate(file.fileno(), 0, parameter.nbytes)
            mapped_tensor = torch.from_file(file.name, True, parameter.numel(), dtype=parameter.dtype)
    except OSError as error:
        raise UserError(
            f"zero.Init cannot keep {name} in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a larger disk"
        ) from None
    parameter.data = mapped_tensor.view(parameter.shape).copy_(parameter.data)


@contextmanager
def GatheredParameters(
    params: Tensor | Iterable[Tensor],
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """Unshards `params` inside the block. On exit, all ranks receive the values that `modifier_rank` holds."""
    parameters: list[Tensor] = []
    if enabled:
        parameters = [params] if isinstance(params, Tensor) else list(params)
    parameters = [parameter for parameter in dict.fromkeys(parameters) if parameter is not None]
    module_states = dict.fromkeys(filter(None, map(get_module_state, parameters)))
    with ExitStack() as stack:
        for state in module_states:
            state_parameters = [parameter for parameter in parameters if get_module_state(parameter) is state]
            stack.enter_context(state.gather_parameters(state_parameters, modifier_rank))
        yield
    if modifier_rank and dist.is_initialized():  # `initialize` broadcasts the values of rank 0
        world = MeshAxis(dist.get_world_size(), dist.get_rank(), dist.group.WORLD)
        device = "cuda" if dist.get_backend() == "nccl" else "cpu"
        for parameter in parameters:
            if not get_module_state(parameter):
                parameter.data.copy_(broadcast_tensor(parameter.data.to(device).contiguous(), world, modifier_rank))


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """A no-op: a parameter that another module reads is gathered without registration."""
