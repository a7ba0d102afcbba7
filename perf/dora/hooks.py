"""What other libraries have put around a module's forward, and how ours gets in beside that."""

from collections.abc import Callable, Container
from functools import cache, partial, wraps
from types import MethodType
from typing import Any

from torch import nn
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

REPLACED = "another library has replaced its forward"


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )


def remove_hooks(module: nn.Module, hooks: Container[Callable[..., Any]]) -> None:
    """Without their handles, which a copy of the module would not have."""
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in table.items() if hook in hooks]:
            del table[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_always_called.pop(key, None)


def undone_later(change: Callable[..., None], *arguments: Any) -> None:
    """torch.compile forbids changes to an object inside a checkpoint. This one is always undone there."""
    _disable_side_effect_safety_checks_for_current_subtracer(change, *arguments)


def is_hooked(module: nn.Module) -> bool:
    """Whether calling the module does anything that its class's forward does not."""
    if any(hook_tables(module)):
        return True
    if "forward" not in module.__dict__:
        return False
    # With a device map every module gets this hook. Unless it offloads, it only moves inputs to the weights.
    hook = module.__dict__.get("_hf_hook")
    idle = hook is None or (type(hook).__name__ == "AlignDevicesHook" and not (hook.offload or hook.no_grad))
    return not idle or is_forward_replaced(module)


def is_forward_replaced(module: nn.Module) -> bool:
    """Whether a call may never reach the forward of the module's class."""
    found = module.__dict__.get(bound_forward_name(module))
    return found is not None and found != type(module).forward.__get__(module)


@cache
def subclass_with(ours: type[nn.Module], stock: Any) -> Any:
    """It calls `fused_forward`, under the name and signature by which transformers and accelerate go."""

    @wraps(stock.forward, updated=())
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.fused_forward(*args, **kwargs)

    members = {"stock": stock, "forward": forward, "__module__": stock.__module__}
    return type(stock.__name__, (ours, stock), members)


def change_class(module: nn.Module, new: type[nn.Module]) -> None:
    """Unlike binding a method, this survives deepcopy and pickling."""
    name = bound_forward_name(module)
    rebind = name in module.__dict__ and not is_forward_replaced(module)
    module.__class__ = new
    if rebind:
        module.__dict__[name] = new.forward.__get__(module)


def bound_forward_name(module: nn.Module) -> str:
    """Two libraries wrap a forward only to move its inputs, and keep the wrapped one under another name."""
    outer = module.__dict__.get("forward")
    if isinstance(outer, partial) and outer.func.__module__ == "accelerate.hooks":
        return "_old_forward"
    if isinstance(outer, MethodType) and outer.__module__ == "swift.tuners.peft":
        return "forward_origin" if outer.__name__ == "keep_device_forward" else "forward"
    return "forward"  # where accelerate also leaves it once its hook is removed
