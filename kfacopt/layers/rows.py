"""A and B have one form, `[N, G, T, F]`: samples, groups, positions, features.

Two kinds are too large to hold as tensors and stand in for one: an embedding's one-hot input and
a convolution's patches.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class OneHot:
    """One-hot rows of length `size` hold `values[n, 0, t]` at `ids[n, 0, t]`, and else zero."""

    ids: Tensor
    values: Tensor
    size: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.ids.shape, self.size)

    def __getitem__(self, samples: slice | Tensor) -> "OneHot":
        return OneHot(self.ids[samples], self.values[samples], self.size)


@dataclass(frozen=True)
class Patches:
    """Patches are the windows that a kernel sees in `source`, `[N, C, *space]`, gathered lazily.

    `padding` holds the zeros added before and after each spatial axis. A row's features are in the
    order of a convolution's weight: channel, then kernel offset.
    """

    source: Tensor
    groups: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @property
    def grid(self) -> list[int]:
        sizes = self.source.shape[2:]
        axes = zip(sizes, self.padding, self.kernel, self.dilation, self.stride, strict=True)
        return [(size + sum(pad) - d * (k - 1) - 1) // s + 1 for size, pad, k, d, s in axes]

    @property
    def shape(self) -> tuple[int, ...]:
        samples, channels = self.source.shape[:2]
        features = channels // self.groups * math.prod(self.kernel)
        return samples, self.groups, math.prod(self.grid), features

    def gather(self, samples: slice, positions: Tensor | None) -> Tensor:
        # With channels outermost, one selection yields the layout that products over rows want.
        padded = pad_space(self.source[samples].transpose(0, 1), self.padding).contiguous()
        corners = _flat_offsets(padded, self.grid, self.stride)
        starts = torch.arange(padded.shape[1], device=padded.device) * math.prod(padded.shape[2:])
        corners = starts.unsqueeze(1) + (corners if positions is None else corners[positions])
        index = _flat_offsets(padded, self.kernel, self.dilation).view(-1, 1, 1) + corners
        values = padded.flatten(1).gather(1, index.view(1, -1).expand(len(padded), -1))
        return values.view(self.groups, self.shape[3], *corners.shape).permute(2, 0, 3, 1)


Rows = Tensor | OneHot
LazyRows = Tensor | OneHot | Patches


def pad_space(x: Tensor, padding: tuple[tuple[int, int], ...], mode: str = "constant") -> Tensor:
    """Pad the spatial axes, given from first to last. `F.pad` takes them from last to first."""
    return F.pad(x, [amount for axis in reversed(padding) for amount in axis], mode=mode)


def _flat_offsets(x: Tensor, counts: list[int] | tuple[int, ...], steps: tuple[int, ...]) -> Tensor:
    """Return where a regular grid's points lie in `x.flatten(2)`, in row-major order."""
    offsets = torch.zeros(1, dtype=torch.long, device=x.device)
    for size, count, step in zip(x.shape[2:], counts, steps, strict=True):
        along = torch.arange(0, count * step, step, device=x.device)
        offsets = (offsets.unsqueeze(1) * size + along).flatten()
    return offsets


def take(rows: LazyRows, samples: slice, positions: Tensor | None, dtype: torch.dtype) -> Rows:
    """Return some samples' rows, at all positions or at each sample's `positions`, `[n, t]`."""
    if isinstance(rows, OneHot):
        return OneHot(rows.ids[samples], rows.values[samples].to(dtype), rows.size)
    if isinstance(rows, Patches):
        return rows.gather(samples, positions).to(dtype)
    rows = rows[samples]
    if positions is not None:
        _, groups, _, features = rows.shape
        rows = rows.gather(2, positions[:, None, :, None].expand(-1, groups, -1, features))
    return rows.to(dtype)


def of_samples(rows: LazyRows, index: Tensor) -> LazyRows:
    """Return the rows of the indexed samples, without gathering patches."""
    return replace(rows, source=rows.source[index]) if isinstance(rows, Patches) else rows[index]


def dense(rows: Rows) -> Tensor:
    if not isinstance(rows, OneHot):
        return rows
    zeros = rows.values.new_zeros(rows.shape)
    return zeros.scatter_(-1, rows.ids.unsqueeze(-1), rows.values.unsqueeze(-1))


def with_ones(rows: Tensor) -> Tensor:
    """Return the rows with a last feature of 1, in the memory layout that is fastest to copy to."""
    samples, groups, positions, features = rows.shape
    if features > 1 and rows.stride(3) == 1:
        result = rows.new_empty(samples, groups, positions, features + 1)
    else:
        result = rows.new_empty(groups, features + 1, samples, positions).permute(2, 0, 3, 1)
    result[..., :-1], result[..., -1] = rows, 1
    return result


def scaled(rows: Rows, factors: Tensor) -> Rows:
    """Return each row times its entry of `factors`, `[N, 1, T]`."""
    if isinstance(rows, OneHot):
        return OneHot(rows.ids, rows.values * factors, rows.size)
    return rows * factors.unsqueeze(-1)


def widened(rows: Rows, size: int) -> Rows:
    """Return the rows with zeros appended, up to `size` features."""
    if isinstance(rows, OneHot):
        return OneHot(rows.ids, rows.values, size)
    assert rows.shape[-1] <= size
    return rows if rows.shape[-1] == size else F.pad(rows, (0, size - rows.shape[-1]))


def features_last(x: Tensor, feature_axes: int = 1, sample_axis: int = 0) -> Tensor:
    """Reshape `[N, *positions, *features]` to `[N, 1, T, F]`. Bare features are one sample."""
    x = x.flatten(-feature_axes)
    if x.dim() == 1:
        x = x.unsqueeze(0)
    elif x.dim() > sample_axis + 1:
        x = x.movedim(sample_axis, 0)
    return x.reshape(len(x), 1, math.prod(x.shape[1:-1]), x.shape[-1])


def channels_first(x: Tensor, groups: int) -> Tensor:
    """Reshape `[N, C, *positions]` to `[N, G, T, C / G]`."""
    return x.reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:])).mT
