"""What Python costs an iteration on the Triton path, with no GPU: python -m scripts.host_time

Small models and short examples run at this pace, whatever the card. Tensors are tiny and Triton's driver is a
stand-in: its compiler and its Python run, and only the launch itself does nothing. So the values are
meaningless, and the time is the host's alone. What CUDA's driver adds to each launch is left out, for all.
"""

import gc
import random
import statistics
import time
import warnings
from contextlib import nullcontext
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

import torch
import triton
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM
from triton.backends.compiler import GPUTarget

from perf.dora import fuse, reuse_norms, what_ran
from perf.dora.ops import backends
from perf.dora.ops.triton_backend import TritonBackend
from perf.workload.implementations import IMPLEMENTATIONS

LAYERS, MICRO_BATCHES, ROUNDS = 4, 4, 100
NAMES = ("lora", "peft", "fused", "fused_reuse", "fused_layers", "fused_adapter_dropout", "fused_lora")


def pretend_to_be_a_gpu() -> None:
    """An sm_90 card that launches nothing."""
    utils = SimpleNamespace(
        load_binary=lambda *_: (1, 1, 32, 0, 1024),
        get_device_properties=lambda _: {"max_shared_mem": 227 * 1024},
        unload_module=lambda *_: None,
    )
    driver = SimpleNamespace(
        utils=utils,
        launcher_cls=lambda *_: lambda *_: None,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernels = TritonBackend()
    vars(backends)["best_backend"] = lambda *_: kernels
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    # On CUDA, dropout is one operation; on a CPU it is several.
    vars(torch.nn.functional)["dropout"] = lambda x, p, *_, **__: torch.native_dropout(x, p, True)[0]


def tiny_llama(name: str) -> Any:
    method = IMPLEMENTATIONS[name]
    shape: Any = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    base: Any = LlamaForCausalLM(LlamaConfig(**shape, num_hidden_layers=LAYERS, vocab_size=16))
    base.bfloat16().activation_checkpointing_enable()
    config = LoraConfig(r=2, lora_dropout=0.05, use_dora=method.is_dora, target_modules="all-linear")
    model = get_peft_model(base, config).train()
    if method.fused:
        fuse(model, **asdict(method.options))
    return model


def iteration_seconds(name: str, model: Any) -> float:
    tokens = torch.ones(1, 2, dtype=torch.long)
    model.zero_grad()
    gc.disable()
    start = time.thread_time()
    with reuse_norms(model) if IMPLEMENTATIONS[name].reuses_norms else nullcontext():
        for _ in range(MICRO_BATCHES):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
    seconds = time.thread_time() - start
    gc.enable()
    return seconds


def main() -> None:
    from perf.formats import Format, print_rows  # the library's tests use the rest without rich

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    pretend_to_be_a_gpu()
    models = {name: tiny_llama(name) for name in NAMES}
    shuffled = random.Random(0)  # what ran just before decides what is left in the CPU's caches
    # The first round compiles the kernels.
    _, *rounds = (
        {name: iteration_seconds(name, models[name]) for name in shuffled.sample(NAMES, len(NAMES))}
        for _ in range(ROUNDS + 1)
    )
    rows = []
    for name, model in models.items():
        assert not IMPLEMENTATIONS[name].fused or set(what_ran(model).backends.values()) == {"triton"}
        low, median, high = statistics.quantiles(times[name] / times["lora"] for times in rounds)
        rows.append(
            {"implementation": name, "of_lora": f"{median:.2f}", "quartiles": f"{low:.2f}–{high:.2f}"}
        )
    print_rows(list(rows[0]), rows, Format.markdown)


if __name__ == "__main__":
    main()
