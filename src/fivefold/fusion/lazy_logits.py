"""A transformers output whose logits are computed on first access."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

_LOGITS_ACCESSORS = frozenset(["logits", "to_tuple", "keys", "values", "items", "get"])


def make_lazy_logits_output(output_class: type, loss: Tensor, make_logits: Callable[[], Tensor]) -> Any:
    output = _make_lazy_output_class(output_class)(loss=loss)
    vars(output)["_make_logits"] = make_logits
    return output


def register_logits_callback(output: Any, callback: Callable[[Tensor], None]) -> None:
    """If `output` has logits that are not computed yet, `callback` gets them when they are."""
    make_logits = getattr(output, "_make_logits", None)
    if make_logits is None:
        return

    def make_and_report_logits() -> Tensor:
        logits = make_logits()
        callback(logits)
        return logits

    vars(output)["_make_logits"] = make_and_report_logits


@functools.cache
def _make_lazy_output_class(output_class: Any) -> Any:
    def materialize_logits(output: Any) -> Any:
        if make_logits := vars(output).pop("_make_logits", None):
            output["logits"] = make_logits()
        return output

    class LazyOutput(output_class):
        def __getattribute__(self, name: str) -> Any:
            return output_class.__getattribute__(materialize_logits(self) if name in _LOGITS_ACCESSORS else self, name)

        def __getitem__(self, key: Any) -> Any:
            return self.loss if key in (0, "loss") else output_class.__getitem__(materialize_logits(self), key)

        def __contains__(self, key: object) -> bool:
            return (key == "logits" and "_make_logits" in vars(self)) or output_class.__contains__(self, key)

        def __iter__(self) -> Any:
            return output_class.__iter__(materialize_logits(self))

        def __len__(self) -> int:
            return output_class.__len__(self) + ("_make_logits" in vars(self))

        def __reduce__(self) -> Any:
            return output_class(**self).__reduce__()

    LazyOutput.__name__ = LazyOutput.__qualname__ = output_class.__name__
    return LazyOutput
