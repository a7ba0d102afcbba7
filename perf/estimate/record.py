"""What a dry run records. None of it depends on the GPU, so one record serves them all."""

from typing import NamedTuple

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
