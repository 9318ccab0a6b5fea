"""Traces the operators that PyTorch code calls, and records where control flow or shapes depend on tensor values."""

import ast
import functools
import itertools
import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

StaticRule = Literal["branch", "shape", "host read"]

_TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep
_RULES_BY_FUNCTION: dict[str, StaticRule] = {
    **dict.fromkeys(["__bool__", "is_nonzero", "__contains__"], "branch"),
    **dict.fromkeys(["item", "tolist", "numpy", "cpu", "__array__", "__repr__", "__format__"], "host read"),
    **dict.fromkeys(["__int__", "__float__", "__complex__", "__index__"], "host read"),
}
_FUNCTIONS_WITH_SIZES = {
    *("zeros", "ones", "empty", "full", "rand", "randn", "arange", "linspace", "eye", "one_hot", "pad", "topk"),
    *("view", "reshape", "expand", "repeat", "narrow", "split", "chunk", "tensor_split"),
}


class CodeLocation(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class StaticViolation(NamedTuple):
    rule: StaticRule
    file: str
    line: int
    operation: str
    code: str


OperatorTrace = list[tuple[str, CodeLocation | None]]


class OperatorTracer:
    def __init__(self) -> None:
        self.violations: dict[tuple[StaticRule, CodeLocation], StaticViolation] = {}
        self.trace: OperatorTrace = []
        """Each operator with its shapes and Python scalars, which together form a compiler's cache key."""
        self._constant_storages = WeakIdKeyDictionary()  # their values do not depend on the input data
        self._current_call: tuple[str, Any, Any] = "", (), {}
        self._root_frame: FrameType | None = None

    @contextmanager
    def trace_calls(self, root_frame: FrameType) -> Iterator[None]:
        """Violations are attributed only to code that `root_frame` calls, never to that frame itself."""
        self.trace = []
        self._root_frame = root_frame
        with _FunctionMode(self), _DispatchMode(self):
            yield

    def handle_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        copies_to_host = name == "to" and any(
            isinstance(arg, str) and arg == "cpu" for arg in (*args, *kwargs.values())
        )
        if (name in _RULES_BY_FUNCTION or copies_to_host) and self._depends_on_data(args):
            self._record_violation(_RULES_BY_FUNCTION.get(name, "host read"), name)
        if name in ("tensor", "as_tensor") and isinstance(args[0], list | tuple) and self._depends_on_data(args):
            self._record_violation("host read", name)
        outer_call = self._current_call
        self._current_call = (name, args, kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            self._current_call = outer_call

    def handle_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        name = operator.overloadpacket.__name__
        arguments = tree_leaves((args, kwargs))
        depends_on_data = name != "lift_fresh" and self._depends_on_data(arguments)
        if depends_on_data:
            self._check_operator(operator, name, args, kwargs)
        result = operator(*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        for storage in _collect_storages(result):
            if depends_on_data or is_random:
                self._constant_storages.pop(storage, None)
            else:
                self._constant_storages[storage] = True
        signature: list[object] = []
        for argument in arguments:
            if isinstance(argument, Tensor):
                signature.append((tuple(argument.shape), argument.dtype))
            elif isinstance(argument, tuple | int | float | str | torch.dtype):
                signature.append(argument)
        frame = self._find_user_frame()
        location = CodeLocation(frame.f_code.co_filename, frame.f_lineno) if frame else None
        self.trace.append((f"{operator}{signature}", location))
        return result

    def _check_operator(self, operator: Any, name: str, args: Any, kwargs: Any) -> None:
        """Record the violation, if any, of an operator whose inputs depend on the data."""
        function_name, function_args, function_kwargs = self._current_call
        if _has_data_dependent_shape(operator, name, args, kwargs):
            self._record_violation("shape", function_name or name)
            return
        if torch.Tag.data_dependent_output not in operator.tags or function_name in _RULES_BY_FUNCTION:
            return
        if function_name == "one_hot":
            num_classes = function_args[1] if len(function_args) > 1 else function_kwargs.get("num_classes", -1)
            if num_classes != -1:  # then only the CPU kernel reads the values, to validate them
                return
        takes_sizes = function_name.removeprefix("new_") in _FUNCTIONS_WITH_SIZES
        self._record_violation("shape" if takes_sizes else "host read", function_name or name)

    def _depends_on_data(self, tree: Any) -> bool:
        return any(
            leaf.layout != torch.strided or leaf.untyped_storage() not in self._constant_storages
            for leaf in tree_leaves(tree)
            if isinstance(leaf, Tensor)
        )

    def _find_user_frame(self) -> FrameType | None:
        """Return the innermost frame outside PyTorch and this file, or None during a built-in backward function."""
        frame: FrameType | None = sys._getframe()
        while frame and (frame.f_code.co_filename == __file__ or frame.f_code.co_filename.startswith(_TORCH_DIRECTORY)):
            frame = frame.f_back
        return None if frame is self._root_frame else frame

    def _record_violation(self, rule: StaticRule, operation: str) -> None:
        frame = self._find_user_frame()
        if frame is None:
            return
        location = CodeLocation(frame.f_code.co_filename, frame.f_lineno)
        if rule == "host read":
            rule = _classify_host_read(frame) or rule
        code = linecache.getline(*location).strip()
        self.violations.setdefault((rule, location), StaticViolation(rule, *location, operation, code))


def _collect_storages(tree: Any) -> list[Any]:
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


def _has_data_dependent_shape(operator: Any, name: str, args: Any, kwargs: Any) -> bool:
    if name in ("index", "index_put", "index_put_"):  # assigning one value through a mask is a static `masked_fill`
        has_mask = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        return has_mask and (name == "index" or args[2].numel() != 1)
    return torch.Tag.dynamic_output_shape in operator.tags and kwargs.get("output_size") is None


def _classify_host_read(frame: FrameType) -> StaticRule | None:
    """Return "branch" or "shape" if the source shows that `frame` uses the value it reads as a condition or a size."""
    line, _, column, _ = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    position = (line or 0, column or 0)
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    enclosing_spans = [(start, rule) for start, end, rule in _find_rule_spans(source) if start <= position < end]
    return max(enclosing_spans)[1] if enclosing_spans else None


@functools.lru_cache(32)
def _find_rule_spans(source: str) -> list[tuple[tuple[int, int], tuple[int, int], StaticRule]]:
    """Return the start, end and rule of each condition and each size expression in `source`."""
    expressions: list[tuple[Any, StaticRule]] = []
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # a notebook cell, or a file that was edited after its import
        return []
    for node in nodes:
        if isinstance(node, ast.If | ast.IfExp | ast.While | ast.Assert):
            expressions.append((node.test, "branch"))
        elif isinstance(node, ast.comprehension):
            expressions += [(test, "branch") for test in node.ifs]
        elif isinstance(node, ast.Subscript) and any(isinstance(child, ast.Slice) for child in ast.walk(node.slice)):
            expressions.append((node, "shape"))
        elif isinstance(node, ast.Call):
            name = getattr(node.func, "attr", getattr(node.func, "id", "")).removeprefix("new_")
            if name == "range":
                expressions.append((node, "branch"))
            elif name in _FUNCTIONS_WITH_SIZES:
                expressions += [(argument, "shape") for argument in node.args]
    return [
        ((expression.lineno, expression.col_offset), (expression.end_lineno, expression.end_col_offset), rule)
        for expression, rule in expressions
    ]


class _FunctionMode(TorchFunctionMode):
    def __init__(self, tracer: OperatorTracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.tracer.handle_function(function, args, kwargs or {})


class _DispatchMode(TorchDispatchMode):
    def __init__(self, tracer: OperatorTracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.tracer.handle_operator(operator, args, kwargs or {})
