"""Takes one loss for each example to per-example gradients, or raises if it cannot be sure."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt.engine import internals
from kfacopt.engine.listener import Forward
from kfacopt.engine.replay import Replayed
from kfacopt.layers.call import Call
from kfacopt.layers.discovery import LayerTypes
from kfacopt.precision import full_precision
from kfacopt.samples import independence
from kfacopt.samples.batch import Batch, terms_of
from kfacopt.samples.factored import Factored
from kfacopt.samples.recorder import Recorder, send


class Guard(Recorder):
    """A recorder that lasts as long as its optimizer.

    No layer's gradient is handed over before a probe of every pair of examples has found that
    layer's rows apart, in a graph of the same structure. Batches 1, 2, 4, 8... are probed again,
    since a path that mixes examples may start at zero.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Callable[[], Iterable[Tensor]],
        layer_types: LayerTypes | None,
    ) -> None:
        self._parameters = parameters
        self._alarmed: set[Tensor] = set()
        self.saw_ordinary_backward = False
        super().__init__(model, self._trainable(), layer_types)
        self.wrapper = next(
            (m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)), None
        )
        self._proven: dict[int, set[str]] = {}
        self._batches, self._is_public = 0, False
        self._source: Tensor | None = None
        self._buffers: dict[str, Tensor] | None = None
        self.engine.before(self.model, self._before_forward)

    def watch(self, parameters: Iterable[Tensor]) -> None:
        super().watch(parameters)
        for parameter in self.names.keys() - self._alarmed:
            self.engine.on_accumulate(parameter, self._note_ordinary_backward)
        self._alarmed.update(self.names)

    def follow(self) -> None:
        """Catch up with parameters that have been added, frozen or thawed."""
        if (trainable := self._trainable()) != self.names.keys():
            self.watch(trainable)

    @contextmanager
    def public(self) -> Iterator[None]:
        """Forwards within this are not of private examples."""
        self._is_public = True
        try:
            yield
        finally:
            self._is_public = False

    def examples(self, losses: Tensor, whole: Collection[Tensor]) -> Batch:
        """What lies behind the losses, with row n for loss n. The graph is freed.

        The calls of the matrices in `whole` are kept as calls.
        """
        self._check_modules()
        self._check_buffers()
        source, self._source = self._source, None
        graph = self.checked_graph([losses])
        names = [layer.name for layer, _ in graph.taps.values()]
        if not names:
            raise ValueError(
                "The losses come from no layer that this optimizer trains. Run the model after "
                "building the optimizer, and keep the losses attached to its graph."
            )
        proven = self._proven.setdefault(hash((*graph.operations, *names)), set())
        may_probe = len(losses) > 1 and (self._probe_is_due or not proven.issuperset(names))
        calls: list[Call] = []
        formed: list[tuple[Tensor, Factored]] = []
        new: set[str] = set()

        def receive(forward: Forward, call: Call) -> None:
            _refuse(independence.row_count_problem([call], len(losses)))
            if may_probe and call.layer.name not in proven and call.grad.any():
                new.add(call.layer.name)
            if isinstance(call.layer, Replayed) or call.layer.parameters[0] in whole:
                calls.append(call)
            else:
                with full_precision([call.grad.device]):
                    formed.extend((p, term.compact()) for p, term in terms_of(call))

        send({self: receive}, [losses], [torch.ones_like(losses)], retain_graph=may_probe)
        if may_probe and (new or self._probe_is_due):
            every_pair = bool(new) or self._batches == 1
            verdict = independence.probe(self, [losses], 0, every_pair, self._batches, source)
            _refuse(verdict.problem)
            proven |= new - verdict.silent
        self._batches += len(losses) > 1
        return Batch(calls, len(losses), formed=formed)

    @property
    def _probe_is_due(self) -> bool:
        return (self._batches + 1).bit_count() == 1

    def _trainable(self) -> set[Tensor]:
        return {parameter for parameter in self._parameters() if parameter.requires_grad}

    def _note_ordinary_backward(self, parameter: Tensor) -> None:
        self.saw_ordinary_backward = True

    def _before_forward(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if internals.is_transformed() or internals.backward_id() is not None:
            return None
        self._check_modules()
        if not torch.is_grad_enabled() or self._is_public:
            return None
        if internals.running_wrapper() not in (None, self.wrapper):
            raise RuntimeError("Give PrivateOptimizer the DDP wrapper, not the module inside it.")
        self.follow()
        self._source = self._buffers = None
        if not self._probe_is_due:
            return None
        self._buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        for key, x in given.items():
            if isinstance(x, Tensor) and x.is_floating_point() and not x.requires_grad:
                # The gradient at an input shows mixing that comes before every trainable layer.
                self._source = x.detach().requires_grad_()
                given[key] = self._source.clone()
                return tuple(given.pop(i) for i in range(len(args))), given
        return None

    def _check_modules(self) -> None:
        _refuse(independence.batch_norm_problem(self.model))
        for name, module in self.model.named_modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                _refuse(f"{name!r} rescales the rows that a batch looks up. Drop its max_norm=.")

    def _check_buffers(self) -> None:
        before, self._buffers = self._buffers or {}, None
        changed = [
            (name, buffer)
            for name, buffer in self.model.named_buffers()
            if name in before and not _same(buffer, before[name])
        ]
        for name, buffer in changed:
            buffer.data = before[name]
        if changed:
            _refuse(
                f"The forward changed the buffer {changed[0][0]!r}, which would keep a trace of "
                "the examples with no noise on it. Put its module in eval mode, or stop it from "
                "tracking statistics."
            )


def _same(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and torch.allclose(x.to_dense(), y.to_dense(), 0, 0, equal_nan=True)


def _refuse(problem: str | None) -> None:
    if problem is not None:
        raise RuntimeError(f"The privacy guarantee would not hold. {problem}")
