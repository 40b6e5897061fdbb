"""Finds the layers in a model, and says why the other parameters are in none."""

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from kfacopt import internals
from kfacopt.layers.base import Layer
from kfacopt.layers.convolution import Convolution, TransposedConvolution
from kfacopt.layers.embedding import Embedding, ScaledEmbedding, behaves_as_scaled_embedding
from kfacopt.layers.found import found_layers
from kfacopt.layers.linear import AttentionProjection, Linear, TransposedLinear
from kfacopt.layers.normalization import (
    BatchNorm,
    GroupNorm,
    LayerNorm,
    RMSNorm,
    SyncBatchNorm,
    behaves_as_rms_norm,
)

LayerTypes = Mapping[type[nn.Module], type[Layer]]
Selection = Iterable[str | nn.Module | Tensor]
"""A selection lists modules, parameters, or the names of either."""

# A class is listed by its qualified name where that avoids importing its library.
_KNOWN: Mapping[type | str, type[Layer]] = {
    nn.Linear: Linear,
    "transformers.pytorch_utils.Conv1D": TransposedLinear,
    nn.Conv1d: Convolution,
    nn.Conv2d: Convolution,
    nn.Conv3d: Convolution,
    nn.ConvTranspose1d: TransposedConvolution,
    nn.ConvTranspose2d: TransposedConvolution,
    nn.ConvTranspose3d: TransposedConvolution,
    nn.Embedding: Embedding,
    nn.LayerNorm: LayerNorm,
    nn.RMSNorm: RMSNorm,
    nn.GroupNorm: GroupNorm,
    nn.BatchNorm1d: BatchNorm,
    nn.BatchNorm2d: BatchNorm,
    nn.BatchNorm3d: BatchNorm,
    nn.SyncBatchNorm: SyncBatchNorm,
    nn.MultiheadAttention: AttentionProjection,
}


@dataclass(frozen=True, eq=False)
class WeightMatrix:
    """A weight matrix lists every layer that uses one matrix. The first gives the layout."""

    layers: list[Layer]

    @property
    def layer(self) -> Layer:
        return self.layers[0]

    @property
    def is_found(self) -> bool:
        """Whether some of its uses can be seen only as operations."""
        return any(layer.is_found for layer in self.layers)

    def flips(self, layer: Layer) -> bool:
        """Return whether the layer uses the matrix transposed, as a tied embedding does."""
        return layer.weight is not None and layer.transposed != self.layer.transposed


@dataclass
class Survey:
    """A survey holds the matrices, every parameter's name, and why the others are in no matrix."""

    matrices: list[WeightMatrix] = field(default_factory=list)
    names: dict[Tensor, str] = field(default_factory=dict)
    reasons: dict[Tensor, str] = field(default_factory=dict)
    adapters: set[Tensor] = field(default_factory=set)


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside any wrappers of DistributedDataParallel and torch.compile."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    compiled = dict(model.named_children()).get(internals.COMPILED_CHILD)
    return model if compiled is None else unwrap(compiled)


def checked_types(layer_types: LayerTypes) -> LayerTypes:
    for module_type, kind in layer_types.items():
        pairs = (module_type, nn.Module), (kind, Layer)
        if not all(isinstance(given, type) and issubclass(given, base) for given, base in pairs):
            raise TypeError(
                "layer_types must map subclasses of nn.Module to subclasses of "
                f"kfacopt.layers.Layer, not {module_type!r} to {kind!r}."
            )
    return dict(layer_types)


def selected(selection: Selection, models: Sequence[nn.Module], argument: str) -> set[Tensor]:
    """Return the parameters that a selection names. Errors call it `argument`."""
    named: dict[str, nn.Module | Tensor] = {}
    for model in models:
        named.update(model.named_modules(remove_duplicate=False))
        named.update(model.named_parameters(remove_duplicate=False))
    parameters: set[Tensor] = set()
    for entry in [selection] if isinstance(selection, str | nn.Module | Tensor) else selection:
        target = named.get(entry) if isinstance(entry, str) else entry
        if not isinstance(target, nn.Module | Tensor):
            raise ValueError(
                f"{argument} takes modules, parameters and, if the model is given, their names in "
                f"model.named_modules() or model.named_parameters(). {entry!r} is none of these."
            )
        parameters.update([target] if isinstance(target, Tensor) else target.parameters())
    return parameters


def survey(
    models: Sequence[nn.Module],
    wanted: Collection[Tensor],
    layer_types: LayerTypes,
    skipped: Collection[Tensor] = frozenset(),
    sought: Collection[Tensor] = frozenset(),
) -> Survey:
    """Sort the parameters in the set `wanted` into matrices.

    Args:
        sought: The parameters to include even if only the functions that use them can be tapped.
    """
    result = Survey()
    uses: dict[Tensor, list[Layer]] = {}
    sequence_first = {part for model in models for part in _sequence_first_modules(model)}
    for name, module in _named_modules(models):
        layers, reason = _layers_of(name, module, layer_types)
        if sought:
            known = {p for layer in layers for p in layer.parameters}
            others = found_layers(name, module, _kind_of(module, layer_types)[1])
            layers += [x for x in others if x.weight in sought and x.weight not in known]
        for key, parameter in module.named_parameters(name, recurse=False):
            result.names.setdefault(parameter, key)
            why = "by skip= or its group's role" if parameter in skipped else reason
            result.reasons.setdefault(parameter, why)
        for layer in layers:
            layer.weight, layer.bias = (
                p if p in wanted and p not in skipped else None for p in (layer.weight, layer.bias)
            )
            if module in sequence_first and not layer.is_stack:
                layer.sample_axis = 1
            if layer.parameters:
                uses.setdefault(layer.parameters[0], []).append(layer)

    taken: set[Tensor] = set()
    for layers in uses.values():
        # An embedding's input side is held as a diagonal, too narrow for a dense use of the weight.
        layers.sort(key=lambda layer: (isinstance(layer, Embedding), layer.is_found))
        first = layers[0]
        layers = [x for x in layers if not x.is_found or x.groups == first.groups]
        if first.bias in taken:
            first.bias = None
        if not first.parameters or any(layer.groups != first.groups for layer in layers):
            continue
        for layer in layers[1:]:
            if layer.bias is not first.bias or layer.transposed != first.transposed:
                layer.bias = None
        taken.update(first.parameters)
        result.matrices.append(WeightMatrix([layer for layer in layers if layer.parameters]))
    result.reasons = {p: reason for p, reason in result.reasons.items() if p not in taken}
    return result


def _named_modules(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module once. With several models, names begin with a model's class and index."""
    seen: set[nn.Module] = set()
    for index, model in enumerate(models):
        prefix = f"{type(model).__name__}{index}" if len(models) > 1 else ""
        yield from model.named_modules(seen, prefix)


def _sequence_first_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the parts of torch's transformers whose inputs are `[T, N, E]`."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder):
            transformer_layer = module.layers[0]
        elif isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            transformer_layer = module
        else:
            continue
        if not getattr(getattr(transformer_layer, "self_attn", None), "batch_first", True):
            yield from module.children()


def _kind_of(module: nn.Module, extra: LayerTypes) -> tuple[type, type[Layer] | None]:
    """Return the nearest of the module's classes that has a layer type, and that type."""
    for base in type(module).__mro__:
        name = f"{base.__module__}.{base.__name__}"
        if kind := extra.get(base) or _KNOWN.get(base) or _KNOWN.get(name):
            return base, kind
    return object, None


def _layers_of(name: str, module: nn.Module, extra: LayerTypes) -> tuple[list[Layer], str]:
    """Return the module's layers, and the reason to give for its parameters that are in none."""
    base, kind = _kind_of(module, extra)
    if kind is None:
        if not behaves_as_rms_norm(module):
            return [], _unknown_reason(module)
        base, kind = type(module), RMSNorm

    if kind is Embedding and behaves_as_scaled_embedding(module):
        base, kind = type(module), ScaledEmbedding
    if not _runs_as(module, base):
        return [], f"it changes the forward of {base.__name__}"
    if nn.utils.parametrize.is_parametrized(module):
        return [], "its weight is computed from other parameters"
    if objection := kind.objection(module):
        return [], objection
    layers = kind.of(name, module)
    tensors = [tensor for layer in layers for tensor in layer.parameters]
    if not all(isinstance(tensor, nn.Parameter) for tensor in tensors):
        return [], "its weight is computed from other parameters"
    if any(tensor.is_complex() or not tensor.numel() for tensor in tensors):
        return [], "it is complex or empty"
    return layers, "it is no column of one layer's matrix"


def _runs_as(module: nn.Module, base: type) -> bool:
    """Return whether the module runs the code of `base`, ignoring wrappers such as accelerate's."""

    def function(owner: object, name: str) -> object:
        method: Any = getattr(owner, name, None)
        while hasattr(method, "__func__") or hasattr(method, "__wrapped__"):
            method = getattr(method, "__func__", None) or inspect.unwrap(method)
        return method

    return all(function(module, key) is function(base, key) for key in internals.FORWARD_METHODS)


def _unknown_reason(module: nn.Module) -> str:
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return "its layer's weight is computed from it"
    if next(module.children(), None) is not None:
        return f"a bare parameter of {type(module).__name__}"
    return f"{type(module).__name__} is not a known layer"
