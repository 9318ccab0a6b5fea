"""Quantile sketches of module tensors and of their transforms, and the summary computed from them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from numbers import Real

import torch
import torch.distributed as dist
from torch import Tensor

from fivefold.monitor.sketch import QuantileSketch, all_reduce_sketches, iterate_chunks
from fivefold.utils.errors import UserError

Transform = Callable[[Tensor], Tensor]
Transforms = Iterable[str | Transform] | Mapping[str, Transform]
QuantileSummary = dict[str, dict[str, tuple[dict[float, float], int]]]
"""{module name: {tensor kind: (quantiles by level, non-finite count)}}"""

_TENSOR_KINDS = ("input", "output", "gradient")
_POWER_TRANSFORMS = {"abs": 1, "square": 2}  # derived from the untransformed tensor's sketch, at no extra cost


class DistributionTracker:
    def __init__(self, quantiles: Iterable[float], transforms: Transforms = ()) -> None:
        self.quantile_levels = list(quantiles)
        for level in self.quantile_levels:
            if not (isinstance(level, Real) and 0 <= float(level) <= 1):
                raise UserError(f"a quantile is a number from 0 to 1, and {level!r} is not")
        self.transforms = _index_transforms_by_name(
            [transforms] if isinstance(transforms, str) or callable(transforms) else transforms
        )
        self.sketches: dict[tuple[str, str], QuantileSketch] = defaultdict(QuantileSketch)

    @torch.no_grad()
    def add(self, module_name: str, kind: str, x: Tensor) -> None:
        self.sketches[module_name, kind].add(x)
        for name, transform in self.transforms.items():
            key = module_name, f"{kind}_{name}"
            if callable(transform):
                # The clone keeps an in-place transform from modifying the training tensor.
                self.sketches[key].add(torch.as_tensor(transform(x.clone())))
            elif transform == "rms":
                for rows in iterate_chunks(torch.atleast_1d(x), keeps_rows=True):
                    partial_sums = [chunk.double().square().sum(-1) for chunk in iterate_chunks(rows)]
                    mean_squares = torch.stack(partial_sums).sum(0) / rows.shape[-1]
                    self.sketches[key].add(mean_squares.sqrt())

    def summarize(self, group: dist.ProcessGroup | None) -> QuantileSummary:
        """Merges the sketches of all ranks in `group`, as a collective call. With None, uses only the local ones."""
        summary: QuantileSummary = defaultdict(dict)
        for (module_name, kind), sketch in all_reduce_sketches(self.sketches, group).items():
            summary[module_name][kind] = sketch.compute_quantiles(self.quantile_levels), sketch.non_finite_count
            if kind not in _TENSOR_KINDS:
                continue
            for name, transform in self.transforms.items():
                if isinstance(transform, str) and transform in _POWER_TRANSFORMS:
                    quantiles = sketch.compute_quantiles(self.quantile_levels, _POWER_TRANSFORMS[transform])
                    summary[module_name][f"{kind}_{name}"] = quantiles, sketch.non_finite_count
        return dict(summary)


def _get_transform_name(transform: str | Transform) -> str:
    return transform if isinstance(transform, str) else getattr(transform, "__name__", "").strip("<>")


def _index_transforms_by_name(transforms: Transforms) -> dict[str, str | Transform]:
    pairs: list[tuple[str, str | Transform]] = (
        list(transforms.items())
        if isinstance(transforms, Mapping)
        else [(_get_transform_name(transform), transform) for transform in transforms]
    )
    for _, transform in pairs:
        if not callable(transform) and transform not in (*_POWER_TRANSFORMS, "rms"):
            raise UserError(f"a transform is 'abs', 'square', 'rms' or a function, and {transform!r} is not")
    transforms_by_name = dict(pairs)
    if len(transforms_by_name) < len(pairs) or "" in transforms_by_name:
        raise UserError("every transform needs a name of its own: pass them as a dict, {name: function}")
    return transforms_by_name
