"""What a dry run records. None of it depends on the GPU, so one record serves them all."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from perf.workload.settings import Workload

# What limits an operation, beside its memory traffic. The work of the first three is in FLOPs, and that of
# the fourth in elements.
HALF_PRODUCTS, FP32_PRODUCTS, ATTENTION, STRIDED = "half products", "fp32 products", "attention", "strided"
INSTRUCTIONS = "instructions"  # of our elementwise kernels, which draw masks and compute activations
STREAMING = "streaming"  # nothing else does


class Job(NamedTuple):
    workload: Workload
    implementation: str


class Operations(NamedTuple):
    """The totals of calls that are alike, in their work for each byte too."""

    part: str
    operator: str
    unit: str
    calls: int
    work: float
    bytes: float


@dataclass(frozen=True)
class DryRun:
    """One iteration of one implementation."""

    workload: Workload
    implementation: str
    operations: list[Operations]
    peak_mib: float
    versions: str  # of the libraries whose code was followed

    @property
    def job(self) -> Job:
        return Job(self.workload, self.implementation)

    def as_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @staticmethod
    def of(fields: dict[str, Any]) -> "DryRun":
        operations = [Operations(*entry) for entry in fields["operations"]]
        return replace(DryRun(**fields), workload=Workload.of(fields["workload"]), operations=operations)
