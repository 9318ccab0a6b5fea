"""`deepspeed.runtime.dataloader`: loaders that are their own iterators."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from torch.utils.data import DataLoader

from fivefold.utils.errors import UserError


class DeepSpeedDataLoader:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataloader = loader
        self.dataset = loader.dataset
        self.data_sampler = loader.sampler
        self.batch_size = loader.batch_size
        self._iterator: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self.dataloader)

    def __iter__(self) -> Self:
        """Starts an epoch, in the same order unless `data_sampler.set_epoch` has been called."""
        self._iterator = None
        return self

    def __next__(self) -> Any:
        if self._iterator is None:
            self._iterator = iter(self.dataloader)
        return next(self._iterator)


class RepeatingLoader:
    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._iterator = iter(loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        for _ in range(2):
            try:
                return next(self._iterator)
            except StopIteration:
                self._iterator = iter(self.loader)
        raise UserError("the loader to be repeated has no batches")
