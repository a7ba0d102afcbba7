"""The implementations, each as a temporary change to the one shared model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from peft.helpers import DoraCaching
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor
from torch.nn.functional import linear

from perf.bench import axolotl, tuning
from perf.bench.models import DTYPES
from perf.bench.subject import ADAPTER, Forward, Subject, dense_weight, overridden
from perf.dora import fuse, reuse_norms
from perf.dora.measuring.rehearsal import Modules
from perf.dora.ops.backends import TORCH, backend_for
from perf.dora.ops.torch_backend import TorchBackend
from perf.dora.profiling import NORM_SPAN, span
from perf.workload.implementations import IMPLEMENTATIONS, Implementation

Clock = Callable[[Callable[[], None]], float]


@dataclass(frozen=True)
class Contender:
    forward: Forward
    # The path that the latest forward really took.
    backend: Callable[[], str]
    # Opened around each iteration.
    window: Callable[[], AbstractContextManager[Any]] = nullcontext

    def iterate(self, subject: Subject, accumulate: Callable[[], None], clock: Clock) -> float:
        """One iteration around the micro-batches in `accumulate`. `clock` runs the part that counts."""

        def train() -> None:
            # Autocast stays open over the window, as in the paper: PEFT then keeps its casts of the adapters.
            with subject.autocast():
                accumulate()
            for optimizer in subject.optimizers:
                optimizer.step()

        if subject.training:
            with self.window():  # a trainer opens it once. It is empty, so the norms are still timed
                return clock(train)
        # Weights never change in inference, so PEFT's cache and ours fill before the clock starts.
        with subject.autocast(), self.window():
            subject.micro_batch(self.forward)
            return clock(accumulate)


def install(name: str, subject: Subject, backend: Any) -> AbstractContextManager[Contender]:
    method = IMPLEMENTATIONS[name]
    if method.own_backend:
        return _matmuls(subject, backend) if method.is_bare_products else _fused(subject, backend, method)
    if method.package:
        return _axolotl(subject, method)
    if method.compiled:
        # Only eager random numbers drop the same inputs as the reference does.
        options: Any = {"fallback_random": True} if subject.workload.dropout else None
        return nullcontext(Contender(torch.compile(subject.model, options=options), lambda: "inductor"))
    if method.norm == "factored":
        return _with_variant(subject, FactoredVariant(), TORCH.name)
    if method.norm == "wide identity":
        return _papers_baseline(subject)
    return _peft_cached(subject) if method.reuses_norms else _stock(subject, method)


@contextmanager
def _peft_cached(subject: Subject) -> Iterator[Contender]:
    try:
        yield Contender(subject.model, lambda: "peft", DoraCaching)
    finally:
        # Training mode empties the cache, which would otherwise count in the next contender's peak.
        subject.model.train().eval()


@contextmanager
def _papers_baseline(subject: Subject) -> Iterator[Contender]:
    """PEFT's own forward, except that autocast does not reach the products with the identity matrix."""

    @torch.no_grad()
    def through_identity(lora_A: Any, lora_B: Any, **_: Any) -> Tensor:
        a = lora_A.weight
        with torch.autocast(a.device.type, enabled=False):
            return lora_B(lora_A(torch.eye(a.shape[1], device=a.device, dtype=a.dtype))).T

    with overridden(subject.magnitudes(), "get_lora_weight", lambda _: through_identity):
        yield Contender(subject.model, lambda: "peft")


@contextmanager
def _with_variant(subject: Subject, variant: DoraLinearVariant | None, backend: str) -> Iterator[Contender]:
    """With no variant PEFT runs its plain LoRA branch."""
    tables: list[Any] = [layer.lora_variant for layer in subject.layers]
    originals = [table.pop(ADAPTER) for table in tables]
    try:
        if variant:
            for table in tables:
                table[ADAPTER] = variant
        yield Contender(subject.model, lambda: backend)
    finally:
        for table, original in zip(tables, originals, strict=True):
            table[ADAPTER] = original


@contextmanager
def _stock(subject: Subject, method: Implementation) -> Iterator[Contender]:
    way = subject.ways.get(method.name, tuning.Way())
    with nullcontext() if method.is_dora else _with_variant(subject, None, ""), tuning.applied(subject, way):
        yield Contender(subject.model, lambda: "peft")


@contextmanager
def _axolotl(subject: Subject, method: Implementation) -> Iterator[Contender]:
    with axolotl.blocks(subject) if method.options.blocks else axolotl.layers(subject):
        yield Contender(subject.model, lambda: "axolotl", partial(axolotl.one_norm_a_window, subject))


@contextmanager
def _fused(subject: Subject, backend: Any, method: Implementation) -> Iterator[Contender]:
    model = subject.model

    def paths_taken() -> str:
        taken = {getattr(layer, "last_backend", "peft") for layer in subject.layers}
        return "+".join(sorted(path for path in taken if path))

    window = partial(reuse_norms, model) if method.reuses_norms else nullcontext
    stock = Modules(model)
    try:
        if (key := (method.name, backend)) not in subject.fused:
            with nullcontext() if method.is_dora else _with_variant(subject, None, ""):
                fuse(model, **asdict(replace(method.options, backend=backend)))
                subject.fused[key] = Modules(model)
        # Fused anew, every sample would decide each layer's plan again, which a training does once.
        subject.fused[key].restore()
        yield Contender(model, paths_taken, window)
    finally:
        stock.restore()


@torch.no_grad()
def factored_norms(weight: Tensor, a: Tensor, b: Tensor, scaling: float, dtype: torch.dtype) -> Tensor:
    with span(NORM_SPAN):
        return TORCH.factored_squares(weight, a.to(dtype), b.to(dtype), scaling).sqrt_()


class FactoredVariant(DoraLinearVariant):
    """The factored norm alone: the rest is ordinary eager operations under autograd."""

    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **kwargs: Any) -> Tensor:
        a, b = module.lora_A[active_adapter], module.lora_B[active_adapter]
        weight, scaling = dense_weight(module), module.scaling[active_adapter]
        norms = factored_norms(weight, a.weight, b.weight, scaling, result.dtype)
        gain = module.lora_magnitude_vector[active_adapter].weight / norms

        dropped = module.lora_dropout[active_adapter](x)
        if dropped is not x:
            base = linear(dropped, weight)
        else:
            base = result if module.base_layer.bias is None else result - module.base_layer.bias
        return result + (gain - 1) * base + (gain * scaling) * b(a(dropped))


@contextmanager
def _matmuls(subject: Subject, requested_backend: str) -> Iterator[Contender]:
    """The floor: a LoRA layer's eight matrix products on `fused`'s back end, with no elementwise pass."""
    dtype = DTYPES[subject.workload.precision]
    on_cpu = subject.device.type == "cpu"
    backend = backend_for(not on_cpu or requested_backend != "auto", subject.device, dtype, dtype)

    def forward_of(layer: Any) -> Any:
        a, b = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
        casts = (a.detach().to(dtype), b.detach().to(dtype))  # before the clock starts
        return partial(_Products.apply, a, b, casts, layer, backend)

    with overridden(subject.layers, "forward", forward_of):
        yield Contender(subject.model, lambda: backend.name)


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _a: Tensor, _b: Tensor, casts: Any, layer: Any, backend: TorchBackend, x: Tensor
    ) -> Tensor:
        (a, b), weight, scaling = casts, dense_weight(layer), layer.scaling[ADAPTER]
        rows = x.flatten(0, -2).to(a.dtype)
        hidden = backend.product(rows, a.T)
        y = backend.add_product_(backend.product(hidden, b.T, scaling), rows, weight.T)
        ctx.save_for_backward(rows, hidden)
        ctx.rest = (a, b, weight, scaling, backend)
        if layer.base_layer.bias is not None:
            y += layer.base_layer.bias
        return y.view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (rows, hidden), (a, b, weight, scaling, backend) = ctx.saved_tensors, ctx.rest
        shape, dy, dx = dy.shape[:-1], dy.flatten(0, -2), None
        dhidden = backend.product(dy, b, scaling)
        if ctx.needs_input_grad[-1]:
            dx = backend.add_product_(backend.product(dhidden, a), dy, weight).view(*shape, -1)
        return backend.product(dhidden.T, rows), backend.product(dy.T, hidden, scaling), None, None, None, dx
