"""Dense references from autograd alone. Nothing here imports kfacopt."""

import torch
from torch.autograd.functional import hessian


def jacobian(output, tensors):
    """`[output.numel(), Σ numel]`."""
    rows = [
        torch.autograd.grad(entry, tensors, retain_graph=True, materialize_grads=True)
        for entry in output.flatten()
    ]
    return torch.stack([torch.cat([part.to_dense().flatten() for part in row]) for row in rows])


def matrix_order(module):
    """Reorders the flat (weight, bias) of a module into row-major `[weight | bias]`."""
    weight, bias = module.weight, getattr(module, "bias", None)
    order = torch.arange(weight.numel()).view(len(weight), -1)
    if bias is not None:
        order = torch.cat([order, weight.numel() + torch.arange(len(bias)).unsqueeze(1)], dim=1)
    return order.flatten()


def as_matrix(module, get):
    """`get(parameter)` for the module's weight and bias, as flat `[weight | bias]`."""
    return torch.cat([get(p).flatten() for p in module.parameters()])[matrix_order(module)]


def loss_hessian(output, loss_of):
    return hessian(loss_of, output.detach()).reshape(output.numel(), output.numel())


def ggn(output, loss_of, tensors):
    """`Jᵀ H J` for the loss `loss_of(output)`."""
    j = jacobian(output, tensors)
    return j.T @ loss_hessian(output, loss_of) @ j


def ggn_block(output, loss_of, module):
    order = matrix_order(module)
    return ggn(output, loss_of, list(module.parameters()))[order][:, order]


def kronecker_factors(model, x, loss_of, module):
    """BB and AA of a Linear or an ungrouped Conv2d under "expand", from the GGN in its output."""
    seen = {}
    handle = module.register_forward_hook(lambda _, args, y: seen.update(x=args[0], y=y))
    output = model(x)
    handle.remove()
    a, y = seen["x"].detach(), seen["y"]
    index = torch.arange(y.numel()).view(y.shape)
    if isinstance(module, torch.nn.Conv2d):
        options = module.kernel_size, module.dilation, module.padding, module.stride
        a, index = torch.nn.functional.unfold(a, *options).mT, index.movedim(1, -1)
    a, index = a.flatten(0, -2), index.flatten(0, -2)
    if module.bias is not None:
        a = torch.cat([a, torch.ones(len(a), 1)], dim=1)
    in_output = ggn(output, loss_of, [y])
    return sum(in_output[row][:, row] for row in index), a.T @ a / len(a)


def sample_gradients(losses, model):
    """`{name: [N, *shape]}`: the gradient of each entry of `losses`, one backward pass each."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = jacobian(losses, list(named.values())).split([p.numel() for p in named.values()], dim=1)
    return {name: x.view(-1, *p.shape) for (name, p), x in zip(named.items(), rows, strict=True)}
