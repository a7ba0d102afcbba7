"""What this CPU computes natively. Outside `dora`, so that listing devices need not load PEFT."""

import platform

import torch


def cpu_emulates(dtype: torch.dtype) -> bool:
    if dtype == torch.float16:
        return not torch.ops.mkldnn._is_mkldnn_fp16_supported()
    if dtype != torch.bfloat16:
        return False
    # On x86 oneDNN also reports support where it only emulates.
    if platform.machine() in ("x86_64", "AMD64"):
        return not torch.cpu._is_avx512_bf16_supported()
    return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
