"""Where the Chrome traces of runs are kept. Only a run with --trace has one, since they are large."""

from pathlib import Path

from perf import paths

FOLDER, SUFFIX = "traces", ".json.gz"


def own_path(run_id: str) -> Path:
    return paths.results_dir() / FOLDER / f"{run_id}{SUFFIX}"


def kept() -> dict[str, Path]:
    """By run id. An id may come from a link or an imported file, so it is looked up and never made a path."""
    stores = (paths.results_dir(), paths.SHIPPED)
    return {
        file.name.removesuffix(SUFFIX): file for store in stores for file in store.glob(f"{FOLDER}/*{SUFFIX}")
    }
