"""How much memory this machine has."""

from pathlib import Path

import psutil

CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def host_bytes() -> int:
    """The machine's memory, or its container's share."""
    limit = CGROUP_LIMIT.read_text().strip() if CGROUP_LIMIT.exists() else ""
    total = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdigit() else total
