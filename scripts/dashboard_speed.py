"""The dashboard's own benchmark: python -m scripts.dashboard_speed. It exits with 1 if a target is missed.

Its stores hold made-up times, in a temporary folder that is deleted afterwards.
"""

import os
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import datetime, timedelta
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa
from playwright.sync_api import sync_playwright

from perf.formats import Format, print_rows
from perf.store.files import write_run
from perf.store.schema import to_table
from scripts.visitor import Visitor

FILES, COLD_STARTS, VISITORS = 2000, 5, 10
# Rows in a file, with the target for a filter change in seconds.
SIZES = {50: 0.2, 500: 1.0}
COLD_START_TARGET, REDRAW_TARGET = 3.0, 0.2
SMALL_FILES, OPENING_TARGET = 5000, 3.0
MODELS = [f"model-{index}" for index in range(VISITORS)]
GPUS, PRECISIONS = ("H100", "H200", "B200", "L40S"), ("bf16", "fp16", "fp32")
REAL_MODELS = ("Qwen3-8B", "Qwen2.5-7B", "Llama-3.2-3B")
OTHER_PAGES = ("size", "why", "compare", "throughput", "plan")


def speedup_of(model: str) -> float:
    return 1.1 + MODELS.index(model) / 10


def fill(folder: Path, rows_in_a_file: int) -> None:
    """Each file sweeps ranks and lengths for one model, GPU and precision, on one of several machines."""
    sizes = list(product([8 * 2**i for i in range(10)], [2**i for i in range(4, 14)]))[: rows_in_a_file // 5]
    noise, templates = random.Random(0), {}
    for model, precision in product(MODELS, PRECISIONS):
        rows = []
        for rank, seq_len in sizes:
            ours = noise.uniform(10, 1000)
            times = {"peft": ours * speedup_of(model), "lora": 0.9 * ours, "factored": 1.05 * ours}
            for name, ms in (times | {"fused": ours, "fused_reuse": ours}).items():
                row = {
                    "model": model,
                    "precision": precision,
                    "rank": rank,
                    "seq_len": seq_len,
                    "num_gpus": 1,
                }
                row |= {
                    "source": "measured",
                    "phase": "gradient",
                    "batch": 1,
                    "grad_accum": 1,
                    "status": "ok",
                }
                samples = [ms * (1 + step / 200) for step in range(-4, 5)]
                outcome = {"samples_ms": samples, "time_ms": ms, "n": 9, "peak_mib": 1000 + ms}
                rows.append(row | outcome | {"implementation": name, "backend": "triton"})
        templates[model, precision] = to_table(rows)
    for index in range(FILES):
        table = templates[noise.choice(MODELS), noise.choice(PRECISIONS)]
        own = {
            "run_id": f"run-{index}",
            "gpu": noise.choice(GPUS),
            "machine_id": f"machine{noise.randrange(4)}",
        }
        for name, value in (own | {"created_at": datetime(2026, 1, 1) + timedelta(hours=index)}).items():
            table = table.set_column(table.column_names.index(name), name, pa.repeat(value, len(table)))
        write_run(table, folder)


@contextmanager
def server(folder: Path, script: Path | None = None) -> Iterator[str]:
    """Of the dashboard, or of another Streamlit `script`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"DORABENCH_DATA": str(folder), "STREAMLIT_SERVER_HEADLESS": "true"}
    command = [sys.executable, "-m", "perf", "serve", "--port", str(port)]
    if script:
        command[2:] = ["streamlit", "run", str(script), f"--server.port={port}", "--server.address=127.0.0.1"]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def cold_starts(folder: Path) -> Iterator[dict[str, Any]]:
    """From the command to the first bar on the screen, and to the whole page sent."""
    (bare := folder / "bare.py").write_text("import streamlit\nstreamlit.bar_chart([1, 2])", encoding="utf-8")
    in_browser: dict[Path | None, list[float]] = {None: [], bare: []}
    on_server = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _, script in product(range(COLD_STARTS), in_browser):
            with browser.new_context() as context:
                page, started = context.new_page(), time.perf_counter()
                with server(folder, script) as url:
                    page.goto(url, wait_until="commit")
                    page.wait_for_selector('[aria-roledescription="bar"]')
                    in_browser[script].append(time.perf_counter() - started)
    for _ in range(COLD_STARTS):
        started = time.perf_counter()
        with server(folder) as url, closing(Visitor(url)) as visitor:
            visitor.open("/")
            on_server.append(time.perf_counter() - started)
    yield line("cold start to the first chart, in Chromium", in_browser[None], COLD_START_TARGET)
    yield line("the same for a Streamlit app of one chart and nothing else", in_browser[bare])
    yield line("cold start to the whole page sent", on_server)


def openings(folder: Path) -> Iterator[dict[str, Any]]:
    """Each file is one run of a real model, and no two share a workload: the worst case."""
    shared = {"source": "measured", "model": "Llama-3.1-8B", "gpu": "H100", "phase": "gradient", "rank": 16}
    shared |= {"status": "ok", "samples_ms": [9.0, 10.0, 11.0], "time_ms": 10.0, "n": 3}
    for index in range(SMALL_FILES):
        run = shared | {"run_id": f"run-{index}", "created_at": datetime(2026, 1, 1), "seq_len": 1 + index}
        write_run(to_table(run | {"implementation": name} for name in ("peft", "lora", "fused")), folder)

    def command() -> float:
        words, started = [sys.executable, "-m", "perf", "query", "SELECT 1"], time.perf_counter()
        environment = os.environ | {"DORABENCH_DATA": str(folder)}
        subprocess.run(words, env=environment, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - started

    yield line(f"{SMALL_FILES:,} files: the first `dorabench query`", [command()])
    later = [command() for _ in range(COLD_STARTS)]
    yield line(f"{SMALL_FILES:,} files: each later one", later, OPENING_TARGET)


def filter_changes(url: str, rows: int, target: float) -> Iterator[dict[str, Any]]:
    """No link is opened twice."""
    queries = [f"model={model}" for model in MODELS] + [f"gpu={gpu}" for gpu in GPUS]
    queries += [f"precision={p}" for p in PRECISIONS] + [f"model={m}&gpu=H100" for m in MODELS[:3]]
    with closing(Visitor(url)) as visitor:
        yield line(f"{rows:,} rows: first visit, reading every file", [visitor.open("/").seconds])
        for page in ("", *OTHER_PAGES):
            visitor.open(f"/{page}")
            seconds = [visitor.open(f"/{page}?{query}").seconds for query in queries]
            yield line(f"{rows:,} rows: filter change on /{page}", seconds, target)


def redraws(url: str) -> Iterator[dict[str, Any]]:
    """Each link changes one control of At my size, to a job that has not been estimated yet."""
    changes = [f"plan_rank={rank}" for rank in (4, 12, 24, 48, 96)] + [f"plan_batch={n}" for n in (2, 3, 4)]
    changes += [f"plan_seq_len={n}" for n in (300, 700, 1500)] + [f"plan_model={m}" for m in REAL_MODELS]
    changes += ["plan_gpu=T4", "plan_gpu=H100", "plan_quantization=nf4", "plan_checkpointing=off"]
    with closing(Visitor(url)) as visitor:
        visitor.open("/size")
        drawn = [visitor.open(f"/size?{change}") for change in changes]
    yield line("At my size: a change, until its curves", [d.seconds_to_charts for d in drawn], REDRAW_TARGET)
    yield line("At my size: a change, until its map and the whole page", [d.seconds for d in drawn])


def crowd(url: str, rows: int) -> dict[str, Any]:
    def visit(model: str) -> float:
        with closing(Visitor(url)) as visitor:
            drawn = visitor.open(f"/?model={model}&source=measured")
        if f"<strong>{speedup_of(model):.2f}×</strong>" not in drawn.text():
            sys.exit(f"The visitor who asked for {model} got another answer.")
        return drawn.seconds

    with ThreadPoolExecutor(VISITORS) as pool:
        return line(
            f"{rows:,} rows: {VISITORS} visitors at once, each answered rightly",
            list(pool.map(visit, MODELS)),
        )


def line(what: str, seconds: list[float], target: float | None = None) -> dict[str, Any]:
    median = statistics.median(seconds)
    verdict = target and ("met" if median <= target else "missed")
    return {"what": what, "median_s": median, "worst_s": max(seconds), "target_s": target, "verdict": verdict}


def main() -> None:
    with tempfile.TemporaryDirectory() as empty:
        lines = list(cold_starts(Path(empty)))
        with server(Path(empty)) as url:
            lines += redraws(url)
    with tempfile.TemporaryDirectory() as folder:
        lines += openings(Path(folder))
    for rows_in_a_file, target in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            fill(Path(folder), rows_in_a_file)
            with server(Path(folder)) as url:
                lines += [
                    *filter_changes(url, FILES * rows_in_a_file, target),
                    crowd(url, FILES * rows_in_a_file),
                ]
    print_rows(list(lines[0]), lines, Format.markdown)
    sys.exit(any(row["verdict"] == "missed" for row in lines))


if __name__ == "__main__":
    main()
