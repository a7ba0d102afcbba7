import threading

import pytest

from perf.errors import InputError
from perf.workload import models


def test_a_hub_that_hangs_is_given_up_on_and_not_asked_again_at_once(monkeypatch):
    asked, released = [], threading.Event()

    def hanging(name, _file):
        asked.append(name)
        released.wait()

    monkeypatch.setattr("huggingface_hub.hf_hub_download", hanging)
    monkeypatch.setattr(models, "HUB_SECONDS", 0.2)
    monkeypatch.setattr(models.time, "monotonic", lambda: 0)
    for _ in range(2):
        with pytest.raises(InputError, match="gave no answer about someone/slow"):
            models.own_config("someone/slow")
    released.set()
    assert asked == ["someone/slow"]
