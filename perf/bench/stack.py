"""The benchmark follows the internals of newer libraries than `perf.dora` needs."""

from importlib.metadata import version

from packaging.version import Version

from perf.errors import InputError

LOWEST = {"torch": "2.11", "transformers": "5.17", "peft": "0.22"}


def require_recent() -> None:
    for name, lowest in LOWEST.items():
        if Version(installed := version(name)).release < Version(lowest).release:
            raise InputError(
                f"Benchmarks and dry runs need {name} {lowest} or newer, and this environment has "
                f"{installed}. Give them an environment of their own. In this one, "
                "perf.dora.measure(trainer) times your job."
            )
