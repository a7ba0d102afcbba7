"""A small padded Llama on the compiled kernels, against the torch back end under the same masks.

Arguments: compute capability, then dropout formulas. Its sizes are multiples of 16, so Triton specialises as
it does for a real model.
"""

import sys
import threading

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from perf import keeping
from perf.dora import fuse, reuse_norms, what_ran
from perf.dora.ops import backends
from perf.dora.ops.torch_backend import TorchBackend
from perf.dora.ops.triton_backend import TritonBackend
from perf.dora.passes import attention
from tests.dora.helpers import padded_batch
from tests.mock_gpu import card as mock
from tests.mock_gpu import ptx

capability = int(sys.argv[1])
card, kernels = mock.install(capability), backends.SelfChecking.of(TritonBackend)
half = torch.bfloat16 if capability >= 80 else torch.float16
keeping.MIN_SECONDS_SAVED, attention.BY_EXAMPLE_ON = 0, ()
checked, used = set(), set()


def execute(launch, kernel, grid, tensors, *rest, **options):
    launch(kernel, grid, tensors, *rest, **options)
    while card.launches:
        sent = card.launches.pop()
        (used if threading.current_thread() is threading.main_thread() else checked).add(sent.function)
        ptx.run(card.kernels[sent.function].asm["ptx"], sent, [t for t in tensors if t is not None])


class SameMasks(TorchBackend):
    def draw_mask(self, shape, device, p):
        ones = torch.ones(shape, dtype=half).flatten(0, -2)
        return kernels.drop(kernels.draw_mask(shape, device, p), p, ones) != 0


def gradients(backend, formula):
    backends.best_backend = lambda *_: backend
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 272, "num_attention_heads": 4, "num_key_value_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=64)).to(half)
    base.gradient_checkpointing_enable({"use_reentrant": False})
    config = LoraConfig(r=16, lora_dropout=0.05, use_dora=True, target_modules="all-linear")
    model = get_peft_model(base, config).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    for each in trained:
        each.data += 0.03 * torch.randn_like(each)
    fuse(model, dropout=formula, skip_padding=True)
    with reuse_norms(model):
        for lengths in ((5, 11), (3, 20, 14)):
            model.zero_grad()
            with torch.autocast("cpu", half):
                loss = model(**padded_batch(lengths)).loss
            (256 * loss).backward()
    report = what_ran(model)
    assert report.padding_skipped > 0.25 and set(report.backends.values()) == {backend.name}
    return torch.cat([each.grad.flatten() for each in trained])


mock.around_launches(execute)
for formula in sys.argv[2:]:
    ours, plain = gradients(kernels, formula), gradients(SameMasks(), formula)
    error = (ours - plain).norm() / plain.norm()
    assert error < 2 * torch.finfo(half).eps, (formula, error)
    assert checked == used, (
        f"{len(checked - used)} kernels were checked in vain, and {len(used - checked)} missed."
    )
    print(f"{formula}: gradients differ by {error:.1e}, with {len(used)} kernels so far")
