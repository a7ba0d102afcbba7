"""What to run first on a GPU, in order of value. Each stage is stopped before its eighth minute ends.

It needs only what `run` needs, and pytest and Hypothesis for the tests. A step that fails does not stop the
next. The exit status is 1 unless every implementation got a time, on the back end that was meant.
"""

import argparse
import json
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from perf.commands.run import brief
from perf.formats import Format, print_rows
from perf.workload.implementations import IMPLEMENTATIONS

STAGE_SECONDS = 470
LLAMA, QWEN = "--model Llama-3.1-8B", "--model Qwen2.5-7B"
# Beside lora again, since only times from one run are compared.
ON_TORCH = "--backend torch --impl lora,fused_reuse"
UNDER_DROPOUT = f"{ON_TORCH},fused_adapter_dropout"
# axolotl runs where it is installed. Its absence is said, and nothing is timed in its place.
RACE = "--impl lora,fused_reuse,fused_layers,fused_adapter_dropout,fused_lora"
PEERS = ",axolotl_blocks" if find_spec("axolotl") else ""
SFT = "--preset sft --impl peft,lora,lora_tuned,fused_reuse,fused_adapter_dropout,fused_auto,fused_lora_auto"
PAPER = "--preset paper --repeats 3"
# The flags of each stage's runs. The tests have none.
STAGES = {
    "smoke": ["--model SmolLM2-135M --preset typical --layers 2 --seq-len 512 --repeats 3"],
    "sft": [f"{LLAMA} {SFT}", f"{LLAMA} {SFT} --quantization nf4"],
    "typical": [f"{LLAMA} --preset typical", f"{LLAMA} --preset typical {UNDER_DROPOUT}"],
    "paper": [
        f"--model Qwen3-VL-8B {PAPER} --impl peft_paper,peft,lora,fused_reuse",
        f"--model Qwen3-VL-8B {PAPER} {ON_TORCH}",
    ],
    "qlora": [f"{LLAMA} --preset qlora", f"{LLAMA} --preset qlora {UNDER_DROPOUT}"],
    "tests": [],
    "race": [f"{LLAMA} --preset {preset} {RACE}{PEERS}" for preset in ("typical", "qlora")],
    "liger": [f"{LLAMA} --preset {preset} --liger {RACE}{PEERS}" for preset in ("typical", "qlora")],
    "qwen": [f"{QWEN} --preset typical", f"{QWEN} --preset qlora"],
    "paper-24b": [f"--model Mistral-Sm-24B {PAPER} --impl peft_paper,lora,fused_reuse"],
}
TESTS = ["pytest", "-q", "-m", "gpu", "tests/dora", "tests/bench"]


def python_module(words: list[str], deadline: float, capture: bool) -> subprocess.CompletedProcess[str]:
    print(f"\n$ python -m {' '.join(words)}", flush=True)
    return subprocess.run(
        [sys.executable, "-m", *words],
        cwd=Path(__file__).parent.parent,
        stdout=subprocess.PIPE if capture else None,
        text=True,
        timeout=max(0, deadline - time.monotonic()),
    )


def measure(flags: str, deadline: float) -> bool:
    words = ["perf", "run", *flags.split(), "--device", "cuda", "--format", "json"]
    result = python_module(words, deadline, capture=True)
    rows = json.loads(result.stdout or "[]")
    if rows:
        print_rows(list(brief(rows)[0]), brief(rows), Format.markdown)
    # Kernels that fail their self-check fall back, and the run itself still succeeds.
    meant = "torch" if ON_TORCH in flags else "triton"
    strays = {row["backend"] for row in rows if IMPLEMENTATIONS[row["implementation"]].own_backend} - {meant}
    if strays:
        print(f"Fused DoRA was meant to run on {meant}, and ran on {', '.join(map(str, strays))}.")
    return result.returncode == 0 and not strays


def run_stage(name: str) -> bool:
    deadline = time.monotonic() + STAGE_SECONDS
    if name in ("race", "liger") and not PEERS:
        print("axolotl_blocks is left out, because axolotl is not installed: pip install --no-deps axolotl")
    try:
        if name == "tests":
            in_parallel = ["--numprocesses", "4"] if find_spec("xdist") else []
            return python_module([*TESTS, *in_parallel], deadline, capture=False).returncode == 0
        outcomes = [measure(flags, deadline) for flags in STAGES[name]]
    except subprocess.TimeoutExpired:
        print(f"Stopped after {STAGE_SECONDS} s. A run whose rounds had ended has stored its times.")
        return False
    return all(outcomes)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)}; by default all")
    stages = parser.parse_args(arguments).stages or list(STAGES)
    if unknown := [name for name in stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join(STAGES)}")
    # Without a GPU every GPU test would skip, and so pass.
    if subprocess.call([sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]):
        parser.error("PyTorch sees no CUDA device")
    failed = [name for name in stages if not run_stage(name)]
    print(f"\nFailed: {', '.join(failed)}." if failed else f"\nPassed: {', '.join(stages)}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
