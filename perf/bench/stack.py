"""The benchmark follows the internals of newer libraries than `perf.dora` needs."""

import re
from importlib.metadata import version

from perf.errors import InputError

LOWEST = {"torch": "2.11", "transformers": "5.17", "peft": "0.19"}


def _release(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)[:2]]


def require_recent() -> None:
    for name, lowest in LOWEST.items():
        if _release(installed := version(name)) < _release(lowest):
            raise InputError(
                f"Benchmarks and dry runs need {name} {lowest} or newer, and this is {installed}. Give them "
                "an environment of their own. In this one, perf.dora.measure(trainer) times your job."
            )
