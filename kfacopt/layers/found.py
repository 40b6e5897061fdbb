"""Makes layers for weights that must be tapped at the torch functions that use them."""

import copy

import torch
from torch import Tensor, nn

from kfacopt import internals
from kfacopt.layers.base import Layer
from kfacopt.layers.convolution import Convolution, Geometry, TransposedConvolution
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.linear import ExpertStack, Linear, TransposedLinear

RECURRENT = nn.RNNBase, nn.RNNCellBase

_MATRICES = Linear, TransposedLinear, Convolution, TransposedConvolution, Embedding
_RESCALINGS = internals.WEIGHT_NORM, internals.SPECTRAL_NORM
_WIDEST_KERNEL = 16
"""A wider "kernel" is more likely a nested stack of matrices, whose factors would dwarf it."""


def found_layers(name: str, module: nn.Module, kind: type[Layer] | None) -> list[Layer]:
    """Return layers for the module's matrices, going by their shapes and its `kind`, if any.

    The bias is left out, as the function that takes the weight may not take the bias.
    """
    if isinstance(module, torch.jit.ScriptModule):  # no mode sees its operations
        return []
    layers: list[Layer] = []
    weight = _weight_of(module)
    weight = None if weight is None or weight.dim() < 2 else weight
    kind = Embedding if isinstance(module, nn.EmbeddingBag) else kind
    if weight is not None and kind in _MATRICES and kind.sliding == (weight.dim() > 2):
        layers.append(kind(name, module, weight, None))
    declared = {layer.weight for layer in layers}
    is_parametrization = isinstance(module, nn.utils.parametrize.ParametrizationList)
    for key, parameter in () if is_parametrization else module.named_parameters(recurse=False):
        if parameter not in declared:
            layers += _bare_parameter_layers(f"{name}.{key}".lstrip("."), module, parameter)
    return [
        as_found(layer)
        for layer in layers
        if layer.parameters[0].is_floating_point() and layer.parameters[0].numel()
    ]


def as_found(layer: Layer) -> Layer:
    """Return a copy whose operations are looked for in any module that holds its weight."""
    layer = copy.copy(layer)
    layer.by_operator = layer.is_found = True
    return layer


def is_vector(parameter: Tensor) -> bool:
    return sum(length > 1 for length in parameter.shape) < 2


def _bare_parameter_layers(name: str, module: nn.Module, parameter: nn.Parameter) -> list[Layer]:
    # A first axis of 1 is for broadcasting, as a table of positions has.
    if is_vector(parameter) or len(parameter) == 1 or parameter.dim() > 5:
        return []
    layers: list[Layer]
    if parameter.dim() > 3:
        if max(parameter.shape[2:]) > _WIDEST_KERNEL:
            return []
        layers = [kernel := Convolution(name, module, parameter, None)]
        kernel.geometry = Geometry.of(parameter.shape[2:])
    elif isinstance(module, RECURRENT):
        return [Linear(name, module, parameter, None)]
    else:
        kind = ExpertStack if parameter.dim() == 3 else Linear
        layers = [kind(name, module, parameter, None) for _ in range(2)]
        layers[1].transposed = True  # either axis may turn out to be the input's
    for layer in layers:
        layer.is_bare = True
    return layers


def _weight_of(module: nn.Module) -> nn.Parameter | None:
    """Return the weight, or the parameter that weight norm, spectral norm or pruning rescales.

    Its step uses the computed weight's factors, which may not suit other parametrizations.
    """
    parameters = dict(module.named_parameters(recurse=False))
    if nn.utils.parametrize.is_parametrized(module, "weight"):
        maps = module.get_submodule("parametrizations.weight")
        if any(type(part).__name__ not in _RESCALINGS for part in maps.children()):
            return None
        parameters = dict(maps.named_parameters(recurse=False))
    names = "weight", "weight_v", "weight_orig", "original1", "original"
    return next((parameters[name] for name in names if name in parameters), None)
