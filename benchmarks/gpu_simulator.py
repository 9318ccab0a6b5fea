"""A simulated H100. Meta tensors report that they are on `cuda:0`, and each kernel is recorded instead of run.

`SimulatedGpu.install` changes torch for the rest of the process. The host and the device each have a clock: a kernel
starts once the host has launched it and the one before has ended, and a synchronisation makes the host wait. Whatever
the host reads from the device is 0, or True.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import gpu_costs as costs
import torch
import torch.nn.functional as F
from gpu_costs import count_bytes, list_tensors
from torch.utils._python_dispatch import TorchDispatchMode

GPU = torch.device("cuda", 0)
TOTAL_MEMORY_BYTES = int(79.2 * 2**30)
CONTEXT_BYTES = 2**30

_TensorBase = torch._C.TensorBase
_FACTORIES = ["empty", "zeros", "ones", "full", "arange", "randn", "empty_like", "zeros_like", "ones_like", "full_like"]
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_DATA_DEPENDENT = {"nonzero", "bincount", "masked_select", "_unique2", "equal"}
_HOST_OPERANDS_ALLOWED = {"copy_", "index", "index_put_", "_index_put_impl_"}


def get_caller():
    """The innermost function of fivefold on the stack."""
    frame = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("fivefold."):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}" if frame else "the caller"


def get_storage_id(tensor):
    return tensor.untyped_storage()._cdata


def get_signature(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.is_meta
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return tuple(map(get_signature, value))
    return type(value), value


def make_result_template(result, arguments):
    """Describes `result` by shapes, and by indices into `arguments` for what aliases them."""
    if isinstance(result, list | tuple):
        templates = [make_result_template(item, arguments) for item in result]
        return lambda tensors: [template(tensors) for template in templates]
    if not isinstance(result, torch.Tensor):
        return lambda _: result
    shape, stride, dtype = result.shape, result.stride(), result.dtype
    for index, argument in enumerate(arguments):
        if argument is result:
            return lambda tensors, index=index: tensors[index]
        if get_storage_id(argument) == get_storage_id(result):
            offset = result.storage_offset() - argument.storage_offset()
            return lambda tensors, index=index, offset=offset: tensors[index].as_strided(
                shape, stride, tensors[index].storage_offset() + offset
            )
    return lambda _: torch.empty_strided(shape, stride, dtype=dtype, device="meta")


class FusedKernelTrace:
    """Inductor's code reads each input and writes each output once, apart from the exceptions in `record`."""

    def __init__(self, name, arguments):
        self.name = name
        self.inputs = {get_storage_id(tensor): tensor for tensor in list_tensors(arguments)}
        self.read_byte_counts = {}
        self.written_byte_counts = {}
        self.bytes_per_s = costs.MEMORY_BYTES_PER_S
        self.reduction_bytes_per_s = None

    def record(self, name, arguments, result):
        operands = list_tensors(arguments)
        for index, tensor in enumerate(operands):
            storage_id = get_storage_id(tensor)
            if storage_id not in self.inputs:
                continue
            if index == 0 and name.endswith("_"):
                self.written_byte_counts[storage_id] = count_bytes(tensor)
            if index > 0 or name not in costs.OVERWRITES:
                byte_count = count_bytes(result if index == 0 and name in costs.GATHERS else tensor)
                region = (storage_id, tensor.storage_offset(), byte_count)
                self.read_byte_counts[region] = byte_count
        if name == "cat":
            self.bytes_per_s = costs.INDUCTOR_CAT_BYTES_PER_S
        if name in costs.REDUCTIONS and isinstance(result, torch.Tensor):
            is_over_rows = result.ndim > 1 and result.shape[-1] == 1
            if result.numel() == 1 and operands[0].numel() > costs.INDUCTOR_MAX_ROW_IN_REGISTERS:
                self.reduction_bytes_per_s = costs.INDUCTOR_FULL_REDUCTION_BYTES_PER_S
            elif is_over_rows and operands[0].shape[-1] > costs.INDUCTOR_MAX_ROW_IN_REGISTERS:
                self.reduction_bytes_per_s = costs.MEMORY_BYTES_PER_S

    def make_kernels(self, result):
        read_byte_count = 0
        for storage_id, tensor in self.inputs.items():
            byte_counts = [count for region, count in self.read_byte_counts.items() if region[0] == storage_id]
            read_byte_count += min(sum(byte_counts), tensor.untyped_storage().nbytes())
        outputs = [tensor for tensor in list_tensors(result) if get_storage_id(tensor) not in self.inputs]
        byte_count = read_byte_count + sum(self.written_byte_counts.values()) + count_bytes(outputs)
        kernels = [costs.make_memory_kernel(self.name, byte_count, self.bytes_per_s)]
        if self.reduction_bytes_per_s:  # a pass of its own
            kernels.append(costs.make_memory_kernel(self.name, read_byte_count, self.reduction_bytes_per_s))
        return kernels


class SimulatedGraph:
    def __init__(self, gpu):
        self.gpu = gpu
        self.kernels = []

    def capture_begin(self, *_, **__):
        self.gpu.capturing_graph = self

    def capture_end(self):
        self.gpu.capturing_graph = None
        self.gpu.capture_count += 1

    def replay(self):
        self.gpu.replay_count += 1
        self.gpu.launch(*self.kernels)


class SimulatedGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.host_s = self.device_s = 0.0
        self.capturing_graph = None
        self.capture_count = 0
        self.allocated_bytes = self.peak_bytes = self.graph_pool_bytes = 0
        self.score_count = 0
        self._storage_ids = set()
        self._result_templates = {}
        self._fused_trace = None
        self._is_dispatching = False
        self._has_unawaited_kernels = False
        self.start_step()

    def start_step(self):
        self.kernels = []
        self.synchronizations = []
        self.host_launch_count = self.replay_count = 0

    def launch(self, *kernels):
        """One call by the host."""
        if self.capturing_graph:
            self.capturing_graph.kernels += kernels
            return
        self.kernels += kernels
        self.host_launch_count += 1
        self._has_unawaited_kernels = True
        self.host_s += costs.HOST_S_PER_LAUNCH
        duration_s = sum(kernel.seconds + costs.KERNEL_GAP_S for kernel in kernels)
        self.device_s = max(self.device_s, self.host_s) + duration_s

    def synchronize(self, operation):
        if self.capturing_graph:
            raise RuntimeError(f"{operation} in {get_caller()} is not permitted during graph capture")
        if self._has_unawaited_kernels:  # reads with no launch between them wait once
            self.synchronizations.append(f"{operation} in {get_caller()}")
        self._has_unawaited_kernels = False
        self.host_s = max(self.host_s, self.device_s)

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        tensors = list_tensors((arguments, keywords))
        if not any(tensor.is_meta for tensor in tensors) and str(keywords.get("device")) != "meta":
            return function(*arguments, **keywords)
        self._is_dispatching = True
        try:
            return self._dispatch(function, arguments, keywords, tensors)
        finally:
            self._is_dispatching = False

    def _dispatch(self, function, arguments, keywords, tensors):
        name = function.overloadpacket.__name__
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*arguments, **keywords)
        if name == "_local_scalar_dense":
            self.synchronize("item")
            return True if tensors[0].dtype == torch.bool else 0
        if name == "copy_" and tensors[0].data_ptr() == tensors[1].data_ptr():  # ATen skips a copy onto itself
            return tensors[0]
        if name in _DATA_DEPENDENT:
            raise RuntimeError(f"{name} in {get_caller()} makes the host wait for its result")
        if name == "_to_copy" and str(keywords.get("device")) == "cpu":
            self.synchronize("copy to the host")
            return torch.zeros(tensors[0].shape, dtype=keywords.get("dtype") or tensors[0].dtype)
        if name in ("copy_", "_to_copy") and not all(tensor.is_meta for tensor in tensors):
            if self.capturing_graph or not (keywords.get("non_blocking") or arguments[2:] == (True,)):
                self.synchronize("copy between the host and the device")
            if name == "copy_" and not arguments[0].is_meta:
                return arguments[0].zero_()
        elif any(not tensor.is_meta and tensor.ndim for tensor in tensors):
            if name not in _HOST_OPERANDS_ALLOWED:
                raise RuntimeError(f"{name} in {get_caller()} has operands on both the host and the device")
            self.synchronize(f"{name} with indices on the host")

        signature = (function, get_signature(arguments), get_signature(keywords))
        if signature not in self._result_templates:
            result = keywords["out"] if "out" in keywords else function(*arguments, **keywords)
            self._result_templates[signature] = make_result_template(result, tensors)
        result = self._result_templates[signature](tensors)
        if self._fused_trace:
            self._fused_trace.record(name, arguments, result)
            return result
        self._track_memory(result)
        if name not in _ALLOCATIONS:
            self.launch(costs.make_operator_kernel(name, get_caller(), arguments, keywords, result))
        return result

    def _track_memory(self, result):
        for tensor in list_tensors(result):
            storage = tensor.untyped_storage()
            if storage._cdata not in self._storage_ids:
                self._storage_ids.add(storage._cdata)
                self.allocated_bytes += storage.nbytes()
                weakref.finalize(storage, self._free_storage, storage._cdata, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)

    def _free_storage(self, storage_id, byte_count):
        self._storage_ids.discard(storage_id)
        self.allocated_bytes -= byte_count

    def run_fused(self, function, arguments):
        """Runs a function that Inductor would compile."""
        if self._fused_trace or not arguments[0].is_meta:
            return function(*arguments)
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        trace = self._fused_trace = FusedKernelTrace(name, arguments)
        try:
            with torch.no_grad():
                result = function(*[value.detach() if torch.is_tensor(value) else value for value in arguments])
        finally:
            self._fused_trace = None
        self._track_memory(result)
        self.launch(*trace.make_kernels(result))
        return result

    def install(self):
        self._patch_tensors()
        self._patch_cuda_module()
        self._patch_vendor_kernels()
        self._patch_triton()

    def _patch_tensors(self):
        def is_on_gpu(tensor):
            return tensor.is_meta and not self._is_dispatching

        def wrap_factory(factory):
            def create_tensor(*arguments, pin_memory=False, **keywords):
                if str(keywords.get("device")).startswith("cuda"):
                    keywords["device"] = "meta"
                return factory(*arguments, **keywords)

            return create_tensor

        def move_tensor(tensor, *arguments, **keywords):
            def replace_device(value):
                return "meta" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

            keywords = {name: replace_device(value) for name, value in keywords.items()}
            return _TensorBase.to(tensor, *map(replace_device, arguments), **keywords)

        def convert_data(data, device=None, factory=torch.tensor, **keywords):
            return factory(data, **keywords).to(device or "cpu")

        for name in _FACTORIES:
            setattr(torch, name, wrap_factory(getattr(torch, name)))
        torch.tensor = convert_data
        tensor_class = torch.Tensor
        tensor_class.device = property(lambda tensor: GPU if is_on_gpu(tensor) else _TensorBase.device.__get__(tensor))
        tensor_class.is_cuda = property(is_on_gpu)
        tensor_class.get_device = lambda tensor: 0 if tensor.is_meta else -1
        tensor_class.to = move_tensor
        tensor_class.pin_memory = lambda tensor: tensor
        tensor_class.tolist = lambda tensor: _TensorBase.tolist(tensor.cpu())
        tensor_class.new_tensor = lambda tensor, data, dtype=None: convert_data(
            data, tensor.device, dtype=dtype or tensor.dtype
        )
        tensor_class.data_ptr = lambda tensor: (
            (get_storage_id(tensor) << 40) + tensor.storage_offset() * tensor.itemsize
            if tensor.is_meta
            else _TensorBase.data_ptr(tensor)
        )

    def _patch_cuda_module(self):
        def get_reserved_bytes(_):
            return self.allocated_bytes + self.graph_pool_bytes

        def get_memory_info(device):
            return TOTAL_MEMORY_BYTES - CONTEXT_BYTES - get_reserved_bytes(device), TOTAL_MEMORY_BYTES

        @contextlib.contextmanager
        def use_stream(_):
            """Only graph capture uses another stream, and what it allocates stays in the graphs' pool."""
            earlier_peak_bytes = self.peak_bytes
            self.peak_bytes = self.allocated_bytes
            yield
            self.graph_pool_bytes = max(self.graph_pool_bytes, self.peak_bytes - self.allocated_bytes)
            self.peak_bytes = max(self.peak_bytes, earlier_peak_bytes)

        name = "NVIDIA H100 80GB HBM3"
        properties = SimpleNamespace(name=name, total_memory=TOTAL_MEMORY_BYTES, multi_processor_count=132)
        constants = {
            "device_count": 1,
            "current_device": 0,
            "set_device": None,
            "empty_cache": None,
            "graph_pool_handle": None,
            "is_bf16_supported": True,
            "get_device_name": name,
            "get_device_capability": (9, 0),
            "get_device_properties": properties,
        }
        for function_name, value in constants.items():
            setattr(torch.cuda, function_name, lambda *_, value=value, **__: value)
        torch.cuda.memory_allocated = lambda _: self.allocated_bytes
        torch.cuda.max_memory_allocated = lambda _: self.peak_bytes
        torch.cuda.memory_reserved = get_reserved_bytes
        torch.cuda.mem_get_info = get_memory_info
        torch.cuda.stream = use_stream
        torch.cuda.synchronize = lambda *_: self.synchronize("synchronize")
        torch.cuda.Stream = lambda _: SimpleNamespace(synchronize=torch.cuda.synchronize)
        torch.cuda.CUDAGraph = functools.partial(SimulatedGraph, self)

    def _patch_vendor_kernels(self):
        gpu = self

        class Attention(torch.autograd.Function):
            @staticmethod
            def forward(ctx, query, key, value, is_causal):
                output = torch.empty_like(query)
                ctx.is_causal = is_causal
                ctx.save_for_backward(query, key, value, output)
                gpu.launch(costs.make_vendor_attention_kernel(query, key, is_causal, is_backward=False))
                return output

            @staticmethod
            def backward(ctx, _):
                query, key, value, _ = ctx.saved_tensors
                gpu.launch(costs.make_vendor_attention_kernel(query, key, ctx.is_causal, is_backward=True))
                return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), None

        def multiply_groups(left, right, offs):
            shape = (len(left), right.shape[-1])
            output = left.new_empty(shape if right.ndim == 3 else (len(offs), *shape))
            flop_count = 2 * left.numel() * right.shape[-1]
            byte_count = count_bytes(left, right, output)
            self.launch(costs.make_matmul_kernel("grouped_mm", byte_count, flop_count, costs.GROUPED_FLOPS_PER_S))
            return output

        F.scaled_dot_product_attention = lambda *operands, is_causal, **_: Attention.apply(*operands, is_causal)
        F.grouped_mm = multiply_groups

    def _patch_triton(self):
        from triton.runtime.jit import KernelInterface

        get_parameters = functools.cache(inspect.signature)

        def launch_kernel(function, *arguments, num_warps=None, num_stages=None, enable_fp_fusion=None, **keywords):
            if not all(tensor.is_meta for tensor in list_tensors(arguments)):
                raise RuntimeError(f"{function.__name__} in {get_caller()} has an argument on the host")
            named_arguments = get_parameters(function).bind(*arguments, **keywords).arguments
            self.launch(costs.make_triton_kernel(function.__name__, named_arguments, self.score_count))

        KernelInterface.__getitem__ = lambda kernel, _: functools.partial(launch_kernel, kernel.fn)
