"""Several profiles as one Chrome trace, one after the other."""

import gzip
import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch.profiler import profile

from perf.errors import InputError
from perf.store import files, traces

FLOW_PHASES = ("s", "t", "f")  # an arrow's start, step and finish


class Trace:
    def __init__(self) -> None:
        self._document: dict[str, Any] = {"traceEvents": []}

    def add(self, profiler: profile) -> None:
        with TemporaryDirectory() as folder:
            profiler.export_chrome_trace(str(file := Path(folder) / "trace.json"))
            added = json.loads(file.read_bytes())
        earlier = self._document["traceEvents"]
        last_arrow = max((event["id"] for event in earlier if event["ph"] in FLOW_PHASES), default=0)
        for event in added["traceEvents"]:
            if event["ph"] in FLOW_PHASES:  # each profile numbers its arrows from the start
                event["id"] += last_arrow + 1
        self._document = added | {"traceEvents": earlier + added["traceEvents"]}
        for private in ("traceName", "host_name"):  # the dashboard offers a trace to every visitor
            self._document.pop(private, None)

    def write(self, file: Path) -> None:
        try:
            file.write_text(json.dumps(self._document), encoding="utf-8")
        except OSError as error:
            raise InputError(f"The trace could not be written to {file}: {error.strerror}.") from error

    def keep(self, run_id: str) -> None:
        """A copy in the store, for the dashboard to offer. A run is not lost for want of room for it."""
        with suppress(OSError):
            (path := traces.own_path(run_id)).parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(path) as file:
                file.write(gzip.compress(json.dumps(self._document).encode(), compresslevel=6))
