"""What the library writes into an output folder, and `dorabench import` reads. See docs/measuring.md."""

import secrets
from datetime import datetime

RECORD_NAME = "dorabench.json"
RECORDED_KINDS = ("measure", "training")
VERSION_KEY, VERSION = "dorabench_record", 1


def new_run_id(started: datetime) -> str:
    """For a recorded run and a benchmark's alike. They sort by time."""
    return f"{started:%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"
