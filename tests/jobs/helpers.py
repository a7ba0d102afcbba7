from contextlib import suppress

import psutil

SMALL_GRID = 'model = "linear-32x32"\nseq_len = 8\nrepeats = 2\nimpl = ["peft", "fused"]\n'


def runs_started_by(pid):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if {"perf", "run"} <= set(child.cmdline()):  # the tests' server is a `streamlit run`
                found.append(child)
    return found


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
