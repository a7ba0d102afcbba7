"""What a module's forward does with its linear layers, by running it on torch.fx proxies.

Names say nothing: many MLPs have a `gate_proj`, an `up_proj` and a `down_proj`, and also a norm, a clamp or a
multiplier.
"""

import copy
import inspect
import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from types import MethodType
from typing import Any, NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import fx, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from perf.dora.ops.gate import GELU, GELU_TANH, SILU, Gate

Forward = Callable[..., Any]  # takes the module, and then its inputs


class Layout(NamedTuple):
    """The names of layers that read one input, in the order of their calls, and then an MLP's `down`."""

    layers: tuple[str, ...]
    gate: Gate | None = None


# Liger's call an autograd function, which a proxy cannot enter.
_SEPARATE = "gate_proj", "up_proj", "down_proj"
LIGERS_FORWARDS = {
    "liger_kernel.transformers.swiglu.LigerSwiGLUMLP.forward": Layout(_SEPARATE, Gate(SILU, True)),
    "liger_kernel.transformers.swiglu.LigerQwen3MoeSwiGLUMLP.forward": Layout(_SEPARATE, Gate(SILU, True)),
    "liger_kernel.transformers.geglu.LigerGEGLUMLP.forward": Layout(_SEPARATE, Gate(GELU_TANH, True)),
    "liger_kernel.transformers.swiglu.LigerPhi3SwiGLUMLP.forward": Layout(
        ("gate_up_proj", "down_proj"), Gate(SILU, True)
    ),
}
# These may stand between layers that are to run at once: they draw no random numbers, and change no input.
RESHAPING = {
    *("getattr", "getitem", "size", "mul", "to", "contiguous", "view", "reshape", "unflatten"),
    *("transpose", "permute", "chunk", "split"),
}


def linear_children(module: nn.Module) -> dict[str, tuple[int, int]]:
    """Each with its inputs and outputs, whether it is adapted or not."""
    found = {}
    for name, child in module._modules.items():
        base: Any = child.get_base_layer() if isinstance(child, BaseTunerLayer) else child
        if isinstance(base, nn.Linear | Conv1D):
            found[name] = (
                (base.nx, base.nf) if isinstance(base, Conv1D) else (base.in_features, base.out_features)
            )
    return found


def looks_like_gated_mlp(module: nn.Module, forward: Forward) -> bool:
    """By its layers' shapes and its one input. Whether it is one, only `layout_of` tells."""
    shapes = list(linear_children(module).values())
    if len(inspect.signature(forward).parameters) != 2:
        return False
    for place, (width, _) in enumerate(shapes):
        inward = shapes[:place] + shapes[place + 1 :]
        if len(set(inward)) == 1 and [outputs for _, outputs in inward] in ([width, width], [2 * width]):
            return True
    return False


def layout_of(module: nn.Module, forward: Forward) -> Layout | None:
    """It must be the same in training with every optional argument, and in eval mode with none."""
    if known := LIGERS_FORWARDS.get(f"{forward.__module__}.{getattr(forward, '__qualname__', '')}"):
        return known
    match = _gated_mlp if looks_like_gated_mlp(module, forward) else _shared_input
    first, second = (match(module, *_trace(module, forward, training)) for training in (True, False))
    return first if first == second else None


class _Proxy(fx.Proxy):
    def __len__(self) -> int:
        raise TypeError("its length is unknown")  # the one error that unpacking passes over


class _Tracer(fx.proxy.GraphAppendingTracer):
    """It can unpack `*x.shape[:-1]`, whose length does not matter here."""

    def proxy(self, node: fx.Node) -> fx.Proxy:
        torch.autocast_increment_nesting()  # the only way to ask for its depth
        node.meta["mode"] = torch.is_grad_enabled(), torch.autocast_decrement_nesting()
        return _Proxy(node, self)

    def iter(self, obj: Any) -> Iterator[Any]:
        return iter([obj[0], obj[1]])


def is_traced_into(module: nn.Module | None) -> bool:
    """Activations and dropout, as opposed to anything with weights."""
    return module is not None and not (module._modules or module._parameters or module._buffers)


def _trace(module: nn.Module, forward: Forward, training: bool) -> tuple[list[fx.Node], fx.Node | None]:
    """The operations, and the result if it could be followed that far, as most attention cannot.

    They end where gradients or autocast are switched. Then there is no result, nor if the module changes.
    """
    tracer, twins = _Tracer(fx.Graph()), list[Any]()

    def twin_of(original: Any, **replaced: Any) -> Any:
        """Without hooks, and with containers of its own, so that no proxy is left in the model."""
        twin = object.__new__(type(original))
        for name, value in (vars(original) | vars(nn.Module()) | {"training": training}).items():
            value = vars(original)[name] if name in ("_modules", "_parameters", "_buffers") else value
            is_own_method = isinstance(value, MethodType) and value.__self__ is original
            own = copy.copy(value) if isinstance(value, list | dict | set) else value
            vars(twin)[name] = MethodType(value.__func__, twin) if is_own_method else own
        vars(twin).update(replaced, _compiled_call_impl=None)
        twins.append(twin)
        return twin

    def child_twin(name: str, child: nn.Module) -> nn.Module:
        if is_traced_into(child):
            twin = twin_of(child)
            vars(twin)["_call_impl"] = MethodType(type(child).forward, twin)
            return twin
        return twin_of(
            child,
            _modules=children_of(child, f"{name}."),
            _call_impl=lambda *args, **more: tracer.create_proxy("call_module", name, args, more),
        )

    def children_of(parent: nn.Module, path: str = "") -> dict[str, nn.Module | None]:
        return {
            name: None if child is None else child_twin(path + name, child)
            for name, child in parent._modules.items()
        }

    _, *parameters = inspect.signature(forward).parameters.values()
    names = [
        each.name
        for each in parameters
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        and (training or each.default is each.empty)
    ]
    with torch.inference_mode(False):
        buffers = {name: None if each is None else each.clone() for name, each in module._buffers.items()}
    twin, result = twin_of(module, _modules=children_of(module), _buffers=buffers), None
    before = list(map(_contents, twins))
    with (
        suppress(Exception),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
        torch.set_grad_enabled(training),
    ):
        result = forward(
            twin, **{name: tracer.create_proxy("placeholder", name, (), {}) for name in names}
        ).node
    is_unchanged = [ids for ids, _ in before] == [_contents(each)[0] for each in twins]
    for each in twins:  # they refer to themselves, and would keep the weights alive until a collection
        vars(each).clear()
    made = list(tracer.graph.nodes)
    alike = list(takewhile(lambda node: node.meta.get("mode") == made[0].meta.get("mode"), made))
    is_whole = is_unchanged and len(alike) == len(made)
    return [node for node in alike if node.op != "placeholder"], result if is_whole else None


def _contents(module: nn.Module) -> tuple[list[int], list[Any]]:
    """What tells whether its attributes have changed, and the objects, whose ids hold while they live."""
    values = list(vars(module).values())
    for container in [each for each in values if isinstance(each, list | dict | set)]:
        values += container.values() if isinstance(container, dict) else container
    versions = [
        each._version for each in values if isinstance(each, torch.Tensor) and not each.is_inference()
    ]
    return [*map(id, values), *versions], values


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _layer_input(module: nn.Module, node: Any) -> fx.Node | None:
    """If the node is a plain call of a linear layer."""
    is_layer = (
        isinstance(node, fx.Node) and node.op == "call_module" and node.target in linear_children(module)
    )
    is_plain = is_layer and len(node.args) == 1 and not node.kwargs and isinstance(node.args[0], fx.Node)
    return node.args[0] if is_plain else None


def _shared_input(module: nn.Module, nodes: list[fx.Node], _result: fx.Node | None) -> Layout | None:
    """The first layers that read one input, with nothing in between that could tell if they ran at once."""

    def is_harmless(node: fx.Node) -> bool:
        if node.op != "call_module":
            return _name(node) in RESHAPING
        return "Norm" in type(child := module.get_submodule(_name(node))).__name__ and not child._modules

    def readers(x: fx.Node, later: list[fx.Node]) -> tuple[str, ...]:
        run = takewhile(lambda node: _layer_input(module, node) is x or is_harmless(node), later)
        return tuple(_name(node) for node in run if _layer_input(module, node))

    for start, first in enumerate(nodes):
        if (x := _layer_input(module, first)) and len(names := readers(x, nodes[start:])) == len(
            set(names)
        ) > 1:
            return Layout(names)
    return None


def _activation(node: fx.Node) -> str | None:
    if node.target is functional.gelu:
        return {"none": GELU, "tanh": GELU_TANH}.get(str(node.kwargs.get("approximate", "none")))
    return SILU if node.target is functional.silu else None


def _half(node: fx.Node) -> tuple[fx.Node, int] | None:
    """For `joined.chunk(2, -1)[place]`, the call of `chunk` and the place."""
    if node.target is not operator.getitem:
        return None
    arguments: Any = node.args
    chunk, place = arguments
    is_halved = _name(chunk) == "chunk" and (*chunk.args[1:], *chunk.kwargs.values()) == (2, -1)
    return (chunk, place) if is_halved and place in (0, 1) else None


def _gated_mlp(module: nn.Module, nodes: list[fx.Node], result: fx.Node | None) -> Layout | None:
    """down(act(gate) ⊙ up), and not one operation more."""
    product = _layer_input(module, result)
    if not (result and product and _name(product) == "mul" and len(product.all_input_nodes) == 2):
        return None
    activated, up = sorted(product.all_input_nodes, key=lambda factor: not _activation(factor))
    if not (activation := _activation(activated)):
        return None
    (gate,) = activated.all_input_nodes
    operations = {gate, up, activated, product, result}
    if (first := _half(gate)) and _half(up) == (first[0], 1 - first[1]):
        inward, is_first = first[0].all_input_nodes, first[1] == 0
        operations |= {first[0], *inward}
    else:
        inward = [node for node in nodes if node in (gate, up)]
        is_first = inward == [gate, up]
        if len(inward) != 2:
            return None

    (x, *others), names = (
        [_layer_input(module, node) for node in inward],
        tuple(map(_name, [*inward, result])),
    )
    reads_the_input = x and x.op == "placeholder" and all(other is x for other in others)
    if reads_the_input and len(set(names)) == len(names) and set(nodes) == operations:
        return Layout(names, Gate(activation, is_first))
    return None
