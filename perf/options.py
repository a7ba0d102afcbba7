"""The library's switches. They need no torch, so that a contender, a record and an estimate can hold them."""

from dataclasses import dataclass, fields
from typing import Literal, get_args

BackendChoice = Literal["auto", "torch"]
# "peft" drops inputs of the base weight's rescaled share too; "adapter" drops only the adapter's.
Formula = Literal["peft", "adapter"]
Recompute = Literal["always", "auto"]


@dataclass(frozen=True)
class Options:
    """As `fuse` describes them."""

    backend: BackendChoice = "auto"
    dropout: Formula = "peft"
    blocks: bool = True
    skip_padding: bool = False
    recompute: Recompute = "always"

    def __post_init__(self) -> None:
        for name, kind in (("backend", BackendChoice), ("dropout", Formula), ("recompute", Recompute)):
            if (value := getattr(self, name)) not in get_args(kind):
                raise ValueError(f"{name} must be {' or '.join(map(repr, get_args(kind)))}, not {value!r}")

    @property
    def callback(self) -> str:
        """The call that gives them."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        changed = [f"{name}={value!r}" for name, value in own.items() if value != getattr(BARE, name)]
        return f"FuseCallback({', '.join(changed)})".replace("'", '"')


BARE = Options(skip_padding=True)  # what FuseCallback() gives
ADAPTER_DROPOUT = Options(dropout="adapter", skip_padding=True)
LINE = Options(dropout="adapter", skip_padding=True, recompute="auto")  # what we recommend
