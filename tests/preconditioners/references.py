"""The orthogonal update's parts, by dense float64 algebra."""

import torch

from kfacopt.preconditioners.polar import ROUNDS


def by_svd(matrix):
    """What the rounds do to the singular values, with no matrix iteration."""
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.pow(4).sum().pow(0.25)
    for a, b, c in ROUNDS:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vh


def unit(x):
    return x / x.norm()


def root(factor, exponent, damping, rows=None, width=None):
    """Of the factor's diagonal blocks, after shrinking them if the count of rows is given."""
    size, eye = len(factor), torch.eye(len(factor))
    count = -(-size // (width or size))
    index = torch.arange(size) // -(-size // count)
    factor = factor * (index == index.unsqueeze(1)) / factor.diag().mean()
    if rows is not None:
        traces = torch.zeros(count).index_add(0, index, factor.diag())
        chance = 2 * (traces.square().sum() + factor.square().sum()) / rows
        factor = factor.lerp(eye, (chance / (factor - eye).square().sum()).clamp_max(1))
    values, basis = torch.linalg.eigh(factor)
    return basis * (values + damping) ** -exponent @ basis.T
