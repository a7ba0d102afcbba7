import threading
from unittest.mock import MagicMock

import pytest
from huggingface_hub.errors import GatedRepoError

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


def test_a_gated_model_says_to_log_in(monkeypatch):
    def gated(*_):
        raise GatedRepoError("401", response=MagicMock())

    monkeypatch.setattr("huggingface_hub.hf_hub_download", gated)
    with pytest.raises(InputError, match=r"someone/gated is gated.*hf auth login"):
        models.own_config("someone/gated")
