"""The child process of `dry_runs`: a line of jobs comes in, and a line goes out for each record."""

import gc
import json
import os
import sys
import traceback
from contextlib import redirect_stdout

from perf import processes
from perf.errors import ERROR_PREFIX, InputError
from perf.workload.settings import Workload, model_label


def main() -> None:
    request, records = json.loads(sys.stdin.readline()), sys.stdout
    processes.exit_with_parent()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real GPU may be busy with a measurement
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # bitsandbytes would load the compiler
    gc.disable()  # loading the libraries makes little garbage, and looking for it takes seconds
    with redirect_stdout(sys.stderr):  # whatever a library prints is not a record
        from perf.bench.dry import stand_ins, tracing

        stand_ins.install(request["as_cuda"])
        gc.freeze()  # each trace starts with a collection, which need not visit the libraries
        gc.enable()
        for fields, implementation in request["jobs"]:
            try:
                record = tracing.dry_run(Workload.of(fields), implementation)
            except InputError as error:
                sys.exit(f"{ERROR_PREFIX}{error}")
            except Exception as error:
                traceback.print_exc()
                cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
                sys.exit(
                    f"{ERROR_PREFIX}{model_label(fields)} cannot be followed without real values: {cause}"
                )
            print(json.dumps(record.as_row()), file=records, flush=True)
    os._exit(0)  # taking PyTorch down would add a second


if __name__ == "__main__":
    main()
