"""What a dry run records. None of it depends on the GPU, so one record serves them all."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from perf.catalog import Gpu
from perf.estimate.estimator import Estimate
from perf.estimate.job import Job
from perf.estimate.pricing import Operations
from perf.workload.settings import Workload
from perf.workload.shape import Shape


class DryRun(NamedTuple):
    """One iteration of one implementation."""

    workload: Workload
    implementation: str
    operations: list[Operations]
    peak_mib: float
    versions: str  # of the libraries whose code was followed

    def on(self, gpu: Gpu) -> Estimate:
        job = Job(Shape(), self.workload, self.implementation)
        return Estimate(job, gpu, {"all": self.peak_mib}, self.operations)

    def as_row(self) -> dict[str, Any]:
        """As it is stored."""
        own = {name: getattr(self, name) for name in ("implementation", "peak_mib", "versions")}
        return vars(self.workload) | own | {"recorded": [entry._asdict() for entry in self.operations]}

    @staticmethod
    def of(row: Mapping[str, Any]) -> "DryRun":
        operations = [Operations(**entry) for entry in row["recorded"]]
        return DryRun(Workload.of(row), row["implementation"], operations, row["peak_mib"], row["versions"])
