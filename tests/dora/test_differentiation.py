"""Whatever PyTorch can do with PEFT's layer gives the same result with ours."""

import pytest
import torch
from torch import autograd, func

from perf.dora import fuse, reuse_norms
from tests.dora.helpers import dora_linear


def trained(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def gradient_penalty(model, x):
    y = model(x.requires_grad_())
    (dx,) = autograd.grad(y.sum(), x, create_graph=True)
    return autograd.grad(y.mean() + dx.pow(2).sum(), [x, *trained(model).values()])


def penalty_on_the_parameters_gradients(model, x):
    parameters = list(trained(model).values())
    first = autograd.grad(model(x.requires_grad_()).tanh().sum(), parameters, create_graph=True)
    return autograd.grad(sum(each.pow(2).sum() for each in first), [x, *parameters])


def jvp(model, x):
    return autograd.functional.jvp(model, x, x.cos())


def hvp(model, x):
    return autograd.functional.hvp(lambda x: model(x).tanh().sum(), x, x.cos())


def batched_jacobian(model, x):
    return autograd.functional.jacobian(model, x, vectorize=True)


def forward_mode(model, x):
    with autograd.forward_ad.dual_level():
        return tuple(autograd.forward_ad.unpack_dual(model(autograd.forward_ad.make_dual(x, x.cos()))))


def func_grad(model, x):
    return func.grad(lambda given: func.functional_call(model, given, x).tanh().sum())(trained(model))


def per_sample_gradients(model, x):
    gradient = func.grad(lambda given, row: func.functional_call(model, given, row[None]).tanh().sum())
    return func.vmap(gradient, (None, 0), randomness="different")(trained(model), x)


def vmap_over_a_backward_pass(model, x):
    y = model(x.requires_grad_())
    return func.vmap(lambda dy: autograd.grad(y, x, dy, retain_graph=True))(
        torch.stack([y.cos(), y.sin()]).detach()
    )


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize(
    "use",
    [
        gradient_penalty,
        penalty_on_the_parameters_gradients,
        jvp,
        hvp,
        batched_jacobian,
        forward_mode,
        func_grad,
        per_sample_gradients,
        vmap_over_a_backward_pass,
    ],
)
def test_the_result_is_pefts(use, dropout):
    def result():
        torch.manual_seed(1)
        return use(model, torch.randn(3, 10).double())

    model = dora_linear(10, 6, rank=3, lora_dropout=dropout).double().train()
    expected = result()
    fuse(model)
    with reuse_norms(model):
        torch.testing.assert_close(result(), expected)


def test_adapter_dropout_has_the_right_second_derivative():
    def forward(x):
        torch.manual_seed(1)
        return model(x).tanh()

    model, x = dora_linear(10, 6, rank=3, lora_dropout=0.25).double().train(), torch.randn(3, 10).double()
    fuse(model, dropout="adapter")
    assert autograd.gradgradcheck(forward, x.requires_grad_())
    inputs = [x, *trained(model).values()]
    plain, recorded = (autograd.grad(forward(x).sum(), inputs, create_graph=each) for each in (False, True))
    torch.testing.assert_close(recorded, plain)
