"""Tracks parameters whose `requires_grad` is switched off after the engine was built.

torch.optim skips a parameter that has no gradient. The engine does so for one that was frozen during the step and
received no gradient on any rank.
"""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor


class FreezeTracker:
    def __init__(self, names: Mapping[Tensor, str]) -> None:
        """`names` holds the parameters that have optimizer state, in the same order on every rank."""
        self._names = names
        self._frozen: set[Tensor] = set()
        self._with_gradient: set[Tensor] = set()

    def begin_step(self) -> None:
        self._frozen.clear()
        self._with_gradient.clear()

    def record_frozen_parameters(self) -> None:
        self._frozen.update(parameter for parameter in self._names if not parameter.requires_grad)

    def record_gradients(self, parameters: Iterable[Tensor]) -> None:
        self._with_gradient.update(parameters)

    def get_local_flags(self) -> list[bool]:
        """Two flags for each parameter, to be summed over the ranks."""
        return [parameter in flagged for parameter in self._names for flagged in (self._frozen, self._with_gradient)]

    def get_inactive_names(self, summed_flags: Sequence[float]) -> frozenset[str]:
        """The parameters that this step must not update."""
        counts = zip(self._names.values(), summed_flags[::2], summed_flags[1::2], strict=True)
        return frozenset(name for name, frozen_count, gradient_count in counts if frozen_count and not gradient_count)
