"""Other packages' optimizers, each set up as its authors advise.

Muon, SINGD and ASDL leave some parameters to another optimizer, which here is AdamW. Muon
shares its learning rate. The other two are on another scale, and take AdamW's as `adamw_lr`.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks import models
from benchmarks.race.training import Learner
from benchmarks.race.workloads import Workload


def adamw(parameters: Iterable[Tensor], lr: float, **options: float) -> Optimizer:
    return torch.optim.AdamW(parameters, lr, betas=(0.9, 0.95), fused=True, **options)


def sgd(model: nn.Module, workload: Workload, lr: float, **options: float) -> Learner:
    return Learner([torch.optim.SGD(model.parameters(), lr, momentum=0.9, fused=True, **options)])


def muon(
    model: nn.Module,
    workload: Workload,
    lr: float,
    weight_decay: float = 0.1,
    in_float32: bool = True,
) -> Learner:
    """Every weight matrix but the head's, with a convolution's kernel seen as `[O, I·k·k]`.

    Each of a stack of experts is a matrix of its own.
    """

    class Muon(torch.optim.Muon):
        """Orthogonalises in float32 on a CPU, where bfloat16 products can be 30 times slower."""

        def step(self, closure: None = None) -> None:
            uncast = mock.patch.object(Tensor, "bfloat16", Tensor.clone)
            with uncast if in_float32 and hidden[0].is_cpu else nullcontext():
                super().step()

    hidden = [layer.weight for layer in _matrix_layers(model)[:-1]]
    others = (m for m in model.modules() if isinstance(m, nn.LSTM | models.Experts))
    hidden += [p for module in others for p in module.parameters() if p.dim() > 1]

    def matrices(tensors: Iterable[Tensor]) -> list[Tensor]:
        return [x for own in tensors for x in (own if own.dim() == 3 else [own.flatten(1)])]

    views = matrices(weight.detach() for weight in hidden)
    optimizer = Muon(views, lr, weight_decay, adjust_lr_fn="match_rms_adamw")

    def share_gradients(*_: object) -> None:
        for view, grad in zip(views, matrices(weight.grad for weight in hidden), strict=True):
            view.grad = grad

    optimizer.register_step_pre_hook(share_gradients)
    return Learner([optimizer, *_for_the_rest(model, hidden, lr, **workload.options)])


def soap(model: nn.Module, workload: Workload, lr: float, **options: float) -> Learner:
    from pytorch_optimizer import SOAP

    return Learner([SOAP(model.parameters(), lr, **options)])


def singd(
    model: nn.Module,
    workload: Workload,
    lr: float,
    damping: float = 1e-3,
    lr_cov: float = 0.3,
    adamw_lr: float = 0.007,
    **options: float,
) -> Learner:
    """At SINGD's default `lr_cov`, its factors barely leave the identity in runs this short."""
    from singd.optim.optimizer import SINGD

    covered = [p for layer in _matrix_layers(model) for p in layer.parameters()]
    optimizer = SINGD(
        model,
        covered,
        lr,
        damping=damping,
        lr_cov=lr_cov,
        loss_average="batch+sequence" if _labels_per_example(workload) > 1 else "batch",
        normalize_lr_cov=True,
        **options,
    )
    return Learner([optimizer, *_for_the_rest(model, covered, adamw_lr, **options)])


def asdl(
    model: nn.Module,
    workload: Workload,
    lr: float,
    damping: float = 1e-3,
    adamw_lr: float = 0.007,
    **options: float,
) -> Learner:
    """K-FAC every tenth step, clipped to norm 1, then SGD with momentum.

    ASDL runs the forward and backward passes itself, and samples the Fisher for cross-entropy
    only.
    """
    from asdl import FISHER_EMP, FISHER_MC, KfacGradientMaker, PreconditioningConfig

    covered = [p for layer in _matrix_layers(model) for p in layer.parameters()]
    labels = workload.batch_size * _labels_per_example(workload)
    config = PreconditioningConfig(
        data_size=labels,
        damping=damping,
        ema_decay=0.1,
        preconditioner_upd_interval=10,
        preconditioner_warmup_steps=5,
        ignore_modules=[nn.Embedding, nn.LayerNorm, nn.BatchNorm2d],
    )
    maker = KfacGradientMaker(
        model, config, FISHER_MC if workload.loss == "cross_entropy" else FISHER_EMP
    )

    def criterion(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
        return workload.criterion(logits, targets) * (labels if reduction == "sum" else 1)

    def backward(inputs: Tensor, targets: Tensor) -> None:
        maker.setup_loss_call(criterion, maker.setup_model_call(model, inputs), targets)
        # A CPU build of torch raises at ASDL's NVTX annotations.
        with mock.patch("torch.cuda.nvtx.range", nullcontext):
            maker.forward_and_backward()
        nn.utils.clip_grad_norm_(covered, 1.0)

    optimizer = torch.optim.SGD(covered, lr, momentum=0.9, fused=True, **options)
    return Learner([optimizer, *_for_the_rest(model, covered, adamw_lr, **options)], backward)


def _matrix_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]


def _for_the_rest(
    model: nn.Module, covered: list[Tensor], lr: float, **options: float
) -> list[Optimizer]:
    rest = [p for p in model.parameters() if p not in set(covered)]
    return [adamw(rest, lr, **options)] if rest else []


def _labels_per_example(workload: Workload) -> int:
    """The number of terms that each example adds to the loss's mean."""
    return workload.train[1][0].numel() if workload.loss == "cross_entropy" else 1
