import subprocess
import sys
from pathlib import Path

from perf import paths


def test_imports_point_one_way():
    """pyproject.toml has the order."""
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=paths.ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "0 broken" in result.stdout, result.stdout
