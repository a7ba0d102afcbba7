import os

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

from perf.dora.ops import backends, dropout, norm, reference

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Tests of Triton kernels need a GPU, or the interpreter that test_without_gpu.py starts them in.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
KERNEL_DEVICE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
KERNEL_MARKS = [] if INTERPRETED else [pytest.mark.gpu]

ALL_RAN = "14 of 14 DoRA layers ran fused: 14 on torch.\n4 of 4 MLP and attention blocks ran fused whole."

# (base, adapter, autocast)
PRECISIONS = [
    (F32, F32, None),
    (F32, F32, BF16),
    (F32, F32, F16),
    (BF16, BF16, None),
    (BF16, BF16, BF16),
    (BF16, F32, None),
    (BF16, F32, BF16),
    (F16, F16, None),
    (F16, F32, None),
    (F16, F32, F16),
]


def precision_id(precision):
    return "-".join(str(dtype).removeprefix("torch.") for dtype in precision)


@torch.no_grad()
def perturb(model, strength=0.05):
    """A fresh adapter has B = 0 and a gain of 1, which hides nearly every fault."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            parameter.normal_(std=strength)
        elif "magnitude" in name:
            parameter.mul_(torch.empty_like(parameter).uniform_(0.7, 1.3))
    return model


def adapted(base_layer, rank=12, base=F32, adapter=F32, device="cpu", **config):
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["0"], **{"use_dora": True, **config})
    model = perturb(get_peft_model(nn.Sequential(base_layer), config))
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(device, adapter if "lora_" in name else base)
    return model


def dora_linear(in_features=72, out_features=104, bias=True, seed=0, **options):
    torch.manual_seed(seed)
    return adapted(nn.Linear(in_features, out_features, bias=bias), **options)


def llama():
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "vocab_size": 64}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **shape))


def dora_llama(targets="all-linear", **config):
    return perturb(
        get_peft_model(llama(), LoraConfig(r=4, target_modules=targets, **{"use_dora": True} | config))
    )


def gradients(model, tokens):
    """A language model's loss and every gradient."""
    model.zero_grad()
    torch.manual_seed(1)
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    trained = [p.grad for p in model.parameters() if p.requires_grad]
    return [loss.detach(), *trained]


def padded_batch(lengths=(9, 3, 5), side="right", seed=0):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask if side == "right" else mask.flip(1)
    tokens = torch.randint(3, 64, mask.shape, generator=torch.Generator().manual_seed(seed)) * mask
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels, "use_cache": False}


def layer_of(model):
    return model.base_model.model[0]


def weights_of(model):
    layer = layer_of(model)
    return {
        "weight": layer.base_layer.weight,
        "bias": layer.base_layer.bias,
        "a": layer.lora_A["default"].weight,
        "b": layer.lora_B["default"].weight,
        "magnitude": layer.lora_magnitude_vector["default"].weight,
    }


def _collect(y, dy, x, weights):
    y.backward(dy.to(y.dtype))
    trained = {name: w.grad for name, w in weights.items() if w is not None and w.requires_grad}
    return {"y": y.detach(), "x": x.grad, **trained}


def outputs(model, x, dy, autocast=None, reentrant=None):
    """The output and every gradient. `reentrant` picks a kind of checkpointing."""
    model.zero_grad()
    torch.manual_seed(1)  # for dropout
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, dtype=autocast, enabled=autocast is not None):
        y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
    return _collect(y, dy, x, weights_of(model))


def dropout_factors(model, x, formula):
    """What dropout multiplies the input by in `outputs`."""
    torch.manual_seed(1)
    module, dtype = layer_of(model).lora_dropout["default"], weights_of(model)["a"].dtype
    if not (module.training and getattr(module, "p", 0)):
        return None
    if formula == "peft":
        return (module(torch.ones_like(x, dtype=dtype)) != 0).double() / (1 - module.p)
    backend = backends.best_backend(x.device, x.dtype, dtype)
    drawn = dropout.dropout_for(module.p, formula, dtype)
    (mask,), ones = dropout.draw(backend, drawn, x, 1), torch.ones_like(x).reshape(-1, x.shape[-1])
    return backend.drop(mask, drawn.p, ones).view(x.shape).double() * drawn.scale


def float64_outputs(model, x, dy, formula="peft", **replaced):
    factors, scaling = dropout_factors(model, x, formula), layer_of(model).scaling["default"]
    weights = {
        name: None if w is None else w.detach().double().requires_grad_(w.requires_grad)
        for name, w in (weights_of(model) | replaced).items()
    }
    x = x.detach().double().requires_grad_()
    dropped = None if factors is None else x * factors
    y = reference.dora_linear(x, **weights, scaling=scaling, dropped=dropped, formula=formula)
    return _collect(y, dy, x, weights)


def yardstick(model, x, dy, formula, autocast, reentrant=None, **replaced):
    """Stock PEFT's result, and the exact one. The "adapter" formula has PEFT's products without dropout."""
    model.train(formula == "peft")
    results = outputs(model, x, dy, autocast, reentrant), float64_outputs(model, x, dy, **replaced)
    model.train()
    return results


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


def assert_within_twice_pefts_error(fused, stock, exact, pefts_exact=None):
    """Under another dropout formula than PEFT's, each has its own exact result."""
    assert fused.keys() == stock.keys() == exact.keys()
    for name in exact:
        assert fused[name].dtype == stock[name].dtype, name
        assert error(fused[name], exact[name]) <= 2 * error(stock[name], (pefts_exact or exact)[name]), name


def counted(monkeypatch, owner, name):
    """A list that grows with each call of the function."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **more: calls.append(1) or function(*args, **more))
    return calls


def count_norms(monkeypatch):
    """A list that grows with each layer's norm."""
    calls, row_norms = [], norm.row_norms

    def counting(backend, weights, *rest):
        calls.extend([1] * len(weights))
        return row_norms(backend, weights, *rest)

    monkeypatch.setattr(norm, "row_norms", counting)
    return calls


class Operations(TorchDispatchMode):
    """Records what would launch a kernel on a GPU: neither views nor allocations."""

    def __init__(self):
        super().__init__()
        self.names, self.product_dtypes = [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if not (operator.is_view or "empty" in name or name in ("_unsafe_view", "_local_scalar_dense")):
            self.names.append(name)
        if name.rstrip("_") in ("mm", "addmm"):
            self.product_dtypes.add(args[-1].dtype)
        return operator(*args, **kwargs or {})
