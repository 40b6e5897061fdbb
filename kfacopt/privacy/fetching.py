"""Fetches and collates each example on its own, so that none can pad or scale another."""

from collections.abc import Callable
from typing import Any

from kfacopt.containers import leaves_of
from kfacopt.distributed.ranks import digest
from kfacopt.isolation import host_streams_seeded, own_stream
from kfacopt.privacy.examples import Examples, joined
from kfacopt.privacy.noise import secret_streams


class Fetcher:
    """Turns a batch's indices into batches of one example, and those into one batch."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], alone: bool) -> None:
        self.dataset, self._collate, self._alone = dataset, collate, alone
        self.template: Any = None
        """The first example, as of this pass. Ordinary tensors always have its shapes."""

    def singles(self, indices: list[int]) -> list[Any]:
        with secret_streams(()):
            return [self._collate(self._fetch(index)) for index in indices]

    def join(self, singles: list[Any]) -> Any:
        if self._alone:
            return Examples(singles)
        if self.template is None:
            (self.template,) = self.singles([0])
        return joined(singles, self.template)

    def describe(self) -> tuple[int, int]:
        """Return the length, and a digest of some examples that differs if their order does."""

        def read(index: int) -> list[object]:
            with own_stream(0, ()), host_streams_seeded(0, 0):
                leaves = leaves_of(self._fetch(index))
            return [x.tolist() if hasattr(x, "tolist") else x for x in leaves if _has_value(x)]

        length = len(self.dataset)
        indices = range(0, length, length // 16 + 1)
        first, again = (digest(list(map(read, indices))) for _ in range(2))
        return length, first if first == again else 0  # it has randomness of its own

    def _fetch(self, index: int) -> Any:
        """Return what a `DataLoader` would give its `collate_fn` for a batch of this example."""
        fetch_many = getattr(self.dataset, "__getitems__", None)
        return fetch_many([index]) if fetch_many else [self.dataset[index]]


class FetchedAlone:
    """Stands for the data set in a `DataLoader`, and differs only in how it fetches a batch."""

    _fetcher: Fetcher

    def __init__(self, fetcher: Fetcher) -> None:
        vars(self)["_fetcher"] = fetcher

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return self._fetcher.singles(indices)

    def __len__(self) -> int:
        return len(self._fetcher.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._fetcher.dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as pickle asks, before there is a fetcher
            raise AttributeError(name)
        return getattr(self._fetcher.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fetcher.dataset, name, value)


def _has_value(leaf: Any) -> bool:
    """Other objects print their address."""
    return isinstance(leaf, int | float | str | bytes | list | tuple) or hasattr(leaf, "tolist")
