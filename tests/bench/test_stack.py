import pytest

from perf.bench import stack
from perf.errors import InputError


@pytest.mark.parametrize(("name", "old"), [("torch", "2.8.0+cu128"), ("peft", "0.17.1")])
def test_an_old_training_stack_is_refused_by_name(name, old, monkeypatch):
    installed = {package: f"{lowest}.0.dev0" for package, lowest in stack.LOWEST.items()}
    monkeypatch.setattr(stack, "version", installed.get)
    stack.require_recent()
    installed[name] = old
    with pytest.raises(InputError, match=rf"need {name} {stack.LOWEST[name]} or newer.*measure\(trainer\)"):
        stack.require_recent()
