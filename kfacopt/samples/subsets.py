"""The ways in which a forward's inputs may hold its samples, each as a way to keep only some."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import chain, combinations, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from kfacopt.inputs import leaves_of, map_leaves, with_leaves

Cut = Callable[[Tensor], Any]
"""Gives the inputs of the samples at these indices."""

_MOST_READINGS = 16


def cuts(inputs: Any, samples: int, axes: Sequence[int], is_ragged: bool) -> Iterator[Cut]:
    """First, all that is as long as the batch is cut. Then less, as some may be so by chance.

    Args:
        axes: Those of a tensor that the samples may lie along, the likeliest first.
        is_ragged: Whether the model may take one list of all samples' ids, and their offsets.
    """
    leaves = list(leaves_of(inputs))
    cutters = {i: _cutter(x, samples, axes) for i, x in enumerate(leaves)}
    found = {place: cutter for place, cutter in cutters.items() if cutter is not None}

    def cut(chosen: dict[int, Cut], index: Tensor) -> Any:
        own = (chosen[i](index) if i in chosen else _copied(x) for i, x in enumerate(leaves))
        return with_leaves(inputs, own)

    if is_ragged and (ragged := _ragged(leaves, samples)):
        yield partial(cut, found | ragged)
    if found:
        later = list(found)[1:]
        spared = chain.from_iterable(combinations(later, n) for n in range(len(later) + 1))
        for places in islice(spared, _MOST_READINGS):
            yield partial(cut, {i: cutter for i, cutter in found.items() if i not in places})
    if found and (folded := _folded(leaves, samples, found)):
        yield partial(cut, found | folded)
    if _has_list(inputs, samples):
        yield partial(_cut_lists, inputs, samples, axes)


def detached(inputs: Any) -> Any:
    def own(x: Any) -> Any:
        if isinstance(x, rnn.PackedSequence):
            return x._replace(data=x.data.detach())
        return x.detach() if isinstance(x, Tensor) else x

    return map_leaves(own, inputs)


def copied(inputs: Any) -> Any:
    """A forward may change its inputs in place."""
    return map_leaves(_copied, inputs)


def _copied(x: Any) -> Any:
    return x.detach().clone() if isinstance(x, Tensor) else x


def _cutter(x: Any, samples: int, axes: Sequence[int]) -> Cut | None:
    if isinstance(x, rnn.PackedSequence):
        return partial(_cut_packed, x) if x.batch_sizes[0] == samples else None
    if isinstance(x, list | tuple):
        return (lambda index: type(x)(x[i] for i in index)) if len(x) == samples else None
    if not isinstance(x, Tensor) and getattr(x, "shape", ())[:1] == (samples,):
        return lambda index: x[index.tolist()]
    for axis in axes if isinstance(x, Tensor) else ():
        if x.shape[axis:][:1] == (samples,):
            return lambda index: x.detach().index_select(axis, index.to(x.device))
    return None


def _cut_packed(x: rnn.PackedSequence, index: Tensor) -> rnn.PackedSequence:
    sequences = rnn.unpack_sequence(x)
    return rnn.pack_sequence([sequences[i].detach() for i in index], enforce_sorted=False)


def _folded(leaves: Sequence[Any], samples: int, found: Collection[int]) -> dict[int, Cut]:
    """Those with several rows for each sample, as an attention mask has one for each head."""

    def cut(x: Tensor, index: Tensor) -> Tensor:
        return x.detach().unflatten(0, (samples, -1))[index.to(x.device)].flatten(0, 1)

    tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor) and i not in found}
    return {i: partial(cut, x) for i, x in tensors.items() if x.dim() and not len(x) % samples}


def _ragged(leaves: Sequence[Any], samples: int) -> dict[int, Cut]:
    """As `nn.EmbeddingBag` takes them. There may be one more offset, for the end."""
    lines = {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.dim() == 1}
    found: dict[int, Cut] = {}
    for place, offsets in lines.items():
        if offsets.is_floating_point() or len(offsets) - samples not in (0, 1):
            continue
        ids = next((lines[i] for i in reversed(lines) if i < place and i not in found), None)
        starts = offsets.tolist()
        if ids is None or starts[0] or starts != sorted(starts) or starts[-1] > len(ids):
            continue
        bounds = [*starts, len(ids)][: samples + 1]
        alike = (i for i, x in lines.items() if len(x) == len(ids) and i != place)
        found |= {i: partial(_cut_bags, lines[i], bounds) for i in alike if i not in found}
        found[place] = partial(_cut_offsets, offsets, bounds)
    return found


def _cut_bags(x: Tensor, bounds: list[int], index: Tensor) -> Tensor:
    return torch.cat([x.detach()[bounds[i] : bounds[i + 1]] for i in index])


def _cut_offsets(offsets: Tensor, bounds: list[int], index: Tensor) -> Tensor:
    ends = offsets.new_tensor([0, *(bounds[i + 1] - bounds[i] for i in index)]).cumsum(0)
    return (ends if len(offsets) == len(bounds) else ends[:-1]).to(offsets.dtype)


def _has_list(inputs: Any, samples: int) -> bool:
    args, kwargs = inputs
    return any(isinstance(x, list | tuple) and len(x) == samples for x in (*args, *kwargs.values()))


def _cut_lists(inputs: Any, samples: int, axes: Sequence[int], index: Tensor) -> Any:
    """An argument may be a list with an item for each sample."""

    def cut(x: Any) -> Any:
        cutter = _cutter(x, samples, axes)
        return copied(x if cutter is None else cutter(index))

    args, kwargs = inputs
    return tuple(map(cut, args)), {key: cut(x) for key, x in kwargs.items()}
