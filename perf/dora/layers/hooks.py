"""What other libraries have put around a module's forward."""

from functools import partial
from types import MethodType
from typing import Any

from torch import nn

REPLACED = "another library has replaced its forward"


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )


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
