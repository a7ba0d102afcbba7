"""Where files live, in a checkout and in an installed wheel."""

import os
import tempfile
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
IN_CHECKOUT = not (PACKAGE / "_files").is_dir()
ROOT = PACKAGE.parent if IN_CHECKOUT else PACKAGE / "_files"

APP = ROOT / "app.py"
CATALOG = ROOT / "data" / "catalog"
ESTIMATES = ROOT / "data" / "estimates"
PUBLISHED = ROOT / "data" / "published"
SHIPPED = ROOT / "data" / "shipped"
SWEEPS = ROOT / "data" / "sweeps"


def results_dir() -> Path:
    """The user's own results."""
    if chosen := os.environ.get("DORABENCH_DATA"):
        return Path(chosen).expanduser().resolve()
    if IN_CHECKOUT:
        return ROOT / "data" / "results"
    from platformdirs import user_data_path  # a bare GPU node, running from a checkout, lacks it

    return user_data_path("dorabench")


def jobs_dir() -> Path:
    return results_dir() / ".jobs"


def dry_runs_dir() -> Path:
    return results_dir() / ".dry-runs"


def locks_dir() -> Path:
    """Not in the store, since processes with different stores share this machine's devices."""
    return Path(os.environ.get("DORABENCH_LOCKS") or tempfile.gettempdir())
