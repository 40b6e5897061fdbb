"""Shows compiled code that a module has hooks.

`torch.compile` does not check whether a module has gained hooks since it was traced, but it does
check for a `forward` of the instance's own. So a hooked layer has one, which calls the usual one.
"""

from collections.abc import Callable
from functools import cache
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from kfacopt.engine import internals


class Marker:
    """Stands in for a module's `forward`. In a copy of the module it only passes calls on."""

    def __init__(self, inner: Callable[..., Any]) -> None:
        self.inner = inner
        self.around: Callable[..., Any] | None = None
        """If set, compiled code calls `around(inner, *args, **kwargs)`."""
        self._replaces = self._removed = False

    @classmethod
    def put_on(cls, module: nn.Module) -> "Marker":
        marker = cls(module.forward)
        marker._replaces = "forward" in vars(module)
        vars(module)["forward"] = MethodType(_with_signature_of(type(module).forward), marker)
        return marker

    def take_off(self, module: nn.Module) -> None:
        """One that lies under another's `forward` does nothing, and may go with that."""
        self._removed, self.around = True, None
        own = vars(module)
        while isinstance(top := getattr(own.get("forward"), "__self__", None), Marker):
            if not top._removed:
                return
            del own["forward"]
            if top._replaces:
                own["forward"] = top.inner

    @internals.never_compiled_alone
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.inner(*args, **kwargs)
        return self.around(self.inner, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A method is pickled by its name, so a module that is loaded gets back the usual `forward`.
        return SimpleNamespace, (), {"forward": self.inner}


@torch.compiler.disable
def run_eagerly(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As `Marker.around`, it keeps the module and all that it calls from being compiled."""
    return forward(*args, **kwargs)


@cache
def _with_signature_of(original: Callable[..., Any]) -> Callable[..., Any]:
    """Frameworks read a model's signature. Compiled code checks that this is the same function."""

    @internals.never_compiled_alone
    def forward(marker: Marker, /, *args: Any, **kwargs: Any) -> Any:
        return marker.forward(*args, **kwargs)

    vars(forward)["__wrapped__"] = original
    return forward
