"""Finds mixing by running a forward again on only some of its samples, which must give the same.

That shows what no gradient does: mixing in frozen layers, in integers, or behind a detach.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from kfacopt.engine.engine import Engine
from kfacopt.engine.seen import outputs_seen
from kfacopt.inputs import leaves_of
from kfacopt.precision import full_precision, working_dtype
from kfacopt.samples import subsets
from kfacopt.samples.steady import Steady

_FAILURES = RuntimeError, ValueError, LookupError, AssertionError, TypeError
_UNCUT = "no input of its forward has one row for each of the {} samples"
_FAILS = "its forward fails on some of the samples alone ({})"
_NO_ROWS = "no output of its forward has one row for each sample"


class Finding(NamedTuple):
    mixing: str | None = None
    doubt: str | None = None
    """Why the probe cannot tell."""
    axes: Sequence[int | None] = ()
    """For each of the outputs, the axis along which it holds the samples, if it does."""


def output_tensors(output: object) -> list[Tensor]:
    """Those that are compared. An integer, such as a prediction, may flip on a rounding."""
    leaves = (x.data if isinstance(x, rnn.PackedSequence) else x for x in leaves_of(output))
    return [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point() and x.dim()]


def sample_axes(model: nn.Module) -> list[int]:
    """The first; but a model that holds torch's sequence-first layers may use the second."""
    kinds = nn.MultiheadAttention, nn.RNNBase
    declared = any(isinstance(m, kinds) and not m.batch_first for m in model.modules())
    return [0, 1] if declared else [0]


@dataclass(frozen=True)
class Rerun:
    """How a module was called, and what it gave. It holds no graph."""

    module: nn.Module
    inputs: Any
    outputs: Sequence[Tensor]
    returns_loss: bool
    """Whether the outputs are those of its last part that gave more than a loss."""
    autocast: tuple[str, torch.dtype, bool]

    @classmethod
    def of(cls, module: nn.Module, inputs: Any, output: object, returns_loss: bool) -> "Rerun":
        kind = next(module.parameters()).device.type
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        outputs = [y.detach() for y in output_tensors(output)]
        return cls(module, subsets.detached(inputs), outputs, returns_loss, autocast)

    def probe(
        self,
        engine: Engine,
        samples: int,
        parameters: Collection[Tensor] = (),
    ) -> Finding:
        """Run two samples, each alone. At most one can be the outlier that sets a statistic.

        Args:
            parameters: If given, the probe is thorough. It also runs each half of the batch, for
                mixing that changes few rows, and compares these parameters' gradients, for mixing
                that a zero hides from the output.
        """
        order = torch.randperm(samples, generator=torch.Generator().manual_seed(0), device="cpu")
        is_ragged = any(isinstance(part, nn.EmbeddingBag) for part in self.module.modules())
        findings, failures = [], []
        with engine.paused():
            for axis in sample_axes(self.module):
                finding = Finding(doubt=_UNCUT.format(samples))
                for cut in subsets.cuts(self.inputs, samples, (axis, 1 - axis), is_ragged):
                    try:
                        finding = self._compare(cut, order, parameters)
                        break
                    except _FAILURES as error:
                        failures.append(str(error).partition("\n")[0])
                        finding = Finding(doubt=_FAILS.format(failures[0]))
                if not (finding.mixing or finding.doubt):
                    return finding
                findings.append(finding)
        return findings[0]

    def _compare(self, cut: subsets.Cut, order: Tensor, parameters: Collection[Tensor]) -> Finding:
        finding = self._compare_under(steady := Steady(is_high=True), cut, order, parameters)
        if steady.has_drawn and not (finding.mixing or finding.doubt):
            other = self._compare_under(Steady(is_high=False), cut, order, parameters)
            finding = other if other.mixing else finding
        if steady.has_drawn and finding.mixing:
            return Finding(f"{finding.mixing} Or its random numbers depend on the batch's size.")
        return finding

    def _compare_under(
        self, steady: Steady, cut: subsets.Cut, order: Tensor, parameters: Collection[Tensor]
    ) -> Finding:
        # Each comes twice, as many a forward squeezes a batch of one. Its size must be a new one.
        copies = 3 if len(order) == 2 else 2
        indices = [index.repeat(copies) for index in order[:2].sort().values.split(1)]
        if parameters and len(order) > 4:
            indices += [half.sort().values for half in order.chunk(2)]
        parts = [(index, self._run(cut(index), steady)) for index in indices]
        finding = self._judge(self.outputs, parts, len(order))
        if finding.mixing or finding.doubt:  # it may only have been dropout, or a later change
            whole = self._run(subsets.copied(self.inputs), steady)
            finding = self._judge(whole, parts, len(order))
        if finding.mixing or finding.doubt or not (parameters or _is_blank(parts)):
            return finding
        trained = list(parameters) or [p for p in self.module.parameters() if p.requires_grad]
        beside = torch.cat([indices[0][:1], indices[1][1:]])
        alone, together = (
            self._gradients(cut(x), steady, len(x), finding.axes, trained)
            for x in (indices[0], beside)
        )
        floor = max((x.norm() for x in alone), default=0) / 100
        if any(
            (x - y).norm() > self._tolerance * (x.norm() + floor)
            for x, y in zip(alone, together, strict=True)
        ):
            return Finding("A sample's gradient changes when other samples do.")
        return finding

    def _judge(
        self, whole: Sequence[Tensor], parts: Sequence[tuple[Tensor, list[Tensor]]], samples: int
    ) -> Finding:
        if any(len(outputs) != len(whole) for _, outputs in parts):
            return Finding(doubt="the number of its outputs depends on the batch")
        axes: list[int | None] = []
        for place, y in enumerate(whole):
            own = [(index, outputs[place]) for index, outputs in parts]
            axes.append(axis := _sample_axis(y, own, samples))
            if axis is not None and any(self._differ(y, *part, axis, samples) for part in own):
                return Finding("A sample's output changes when other samples do.")
        return Finding(axes=axes) if any(x is not None for x in axes) else Finding(doubt=_NO_ROWS)

    def _differ(self, whole: Tensor, index: Tensor, part: Tensor, axis: int, samples: int) -> bool:
        x, y = _by_sample(whole, axis, samples), _by_sample(part, axis, len(index))
        # A model may trim the padding that the samples at hand do not need.
        shared = (slice(min(sizes)) for sizes in zip(x.shape[1:], y.shape[1:], strict=True))
        corner = (slice(None), *shared)
        typical = _bounded(x[:: len(x) // 8 + 1][corner]).norm(dim=1).median()
        x, y = _bounded(x[index.to(x.device)][corner]), _bounded(y[corner])
        return bool(
            ((x - y).norm(dim=1) > self._tolerance * x.norm(dim=1).clamp_min(typical)).any()
        )

    @cached_property
    def _tolerance(self) -> float:
        """Kernels round differently at another batch size, so a small change is none."""
        _, low, autocasts = self.autocast
        tensors = *self.outputs, *(p for p in self.module.parameters() if p.is_floating_point())
        dtypes = {x.dtype for x in tensors} | ({low} if autocasts else set())
        # Many a model in float64 has a norm or a softmax in float32.
        return float(max(1e-5, *(torch.finfo(dtype).eps ** 0.5 for dtype in dtypes)))

    def _gradients(
        self,
        inputs: Any,
        steady: Steady,
        count: int,
        axes: Sequence[int | None],
        parameters: list[Tensor],
    ) -> list[Tensor]:
        """Sketches of those of a fixed mixture of the first sample's outputs."""

        def differentiate(outputs: list[Tensor]) -> list[Tensor]:
            pairs = zip(outputs, axes, strict=True)
            rows = [_by_sample(y, a, count)[0] for y, a in pairs if a is not None]
            total = sum((y * _weights_like(y)).sum() for y in rows if y.requires_grad)
            if not (isinstance(total, Tensor) and parameters):
                return []
            grads = torch.autograd.grad(total, parameters, materialize_grads=True)
            return list(map(_sketch, grads))

        return self._run(inputs, steady, differentiate)

    def _run(
        self,
        inputs: Any,
        steady: Steady,
        then: Callable[[list[Tensor]], list[Tensor]] | None = None,
    ) -> list[Tensor]:
        last: list[object] = [None]

        def see(output: object) -> None:
            last[0] = output if output_tensors(output) else last[0]

        with ExitStack() as stack:
            stack.enter_context(full_precision([torch.device(self.autocast[0])]))
            stack.enter_context(torch.set_grad_enabled(then is not None))
            stack.enter_context(steady.undisturbed(self.module))
            parts = [*self.module.modules()] if self.returns_loss else []
            stack.enter_context(outputs_seen(parts, see))
            with torch.autocast(*self.autocast), steady:
                see(self.module(*inputs[0], **inputs[1]))
            outputs = output_tensors(last[0])
            return outputs if then is None else then(outputs)


def _is_blank(parts: Sequence[tuple[Tensor, list[Tensor]]]) -> bool:
    """Whether the outputs cannot show what went into them, as from a head that starts at zero."""
    return all(torch.equal(*pair) for pair in zip(parts[0][1], parts[1][1], strict=False))


def _sketch(grad: Tensor) -> Tensor:
    """Its rows' and its columns' weighted sums, which keep a change and about its size."""
    x = torch.atleast_2d(grad.to_dense()).flatten(1).to(working_dtype(grad))
    across, down = _weights_like(x[0]), _weights_like(x[:, 0])
    return torch.cat([x @ across, down @ x])


def _sample_axis(whole: Tensor, parts: Sequence[tuple[Tensor, Tensor]], samples: int) -> int | None:
    """The first along which each sample has one row, or else equally many, in every run."""

    def fits(axis: int) -> bool:
        sizes = ((y.shape[axis] if y.dim() == whole.dim() else -1, len(i)) for i, y in parts)
        return all(size * samples == whole.shape[axis] * count for size, count in sizes)

    found: Iterator[int] = (a for a in range(whole.dim()) if whole.shape[a] % samples == 0)
    return next(filter(fits, found), None) if whole.numel() else None


def _by_sample(y: Tensor, axis: int, samples: int) -> Tensor:
    return y.movedim(axis, 0).unflatten(0, (samples, -1))


def _bounded(rows: Tensor) -> Tensor:
    """`[n, F]`. Logarithmic far from zero, so that a mask's huge entries hide no others."""
    return rows.to(working_dtype(rows)).flatten(1).nan_to_num(nan=1e30).clamp_(-1e30, 1e30).asinh_()


def _weights_like(y: Tensor) -> Tensor:
    """Each follows from its entry's position alone, so trimmed padding changes no other."""
    phases = torch.zeros((), device=y.device)
    for axis, size in enumerate(y.shape):
        phases = phases.unsqueeze(-1) + torch.arange(size, device=y.device) * (axis + 2) ** 0.5
    return phases.add(1).sin().to(y.dtype)
