"""A command's flags as a grid of fields. An empty field shows in grey what it comes to."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import streamlit as st

from perf.ui import link

FIELDS_IN_A_ROW = 4
SWITCH = {"checkpointing": ("on", "off")}
UNUSED, ALL_LAYERS = "not used", "all"


@dataclass(frozen=True)
class Form:
    prefix: str
    options: Mapping[str, Sequence[str]]
    decimals: Collection[str]  # any other flag without options is a whole number

    def read(self, names: Iterable[str]) -> dict[str, Any]:
        return {
            name: link.choice(self.prefix + name, self.options[name])
            if name in self.options
            else link.number(self.prefix + name, float if name in self.decimals else int)
            for name in names
        }

    def draw(
        self, texts: Mapping[str, tuple[str, str]], given: Mapping[str, Any], settled: Mapping[str, str]
    ) -> None:
        """`texts` has each field's label and help."""
        for index, (name, (label, explanation)) in enumerate(texts.items()):
            if index % FIELDS_IN_A_ROW == 0:
                columns = st.columns(FIELDS_IN_A_ROW)
            column = columns[index % FIELDS_IN_A_ROW]
            shared: dict[str, Any] = {"help": explanation, "placeholder": settled.get(name, "Default")}
            shared |= link.bound(self.prefix + name, given[name])
            if name in self.options:
                column.selectbox(label, self.options[name], index=None, **shared)
            elif name in self.decimals:
                column.number_input(label, value=None, step=0.05, format="%g", **shared)
            else:
                column.number_input(label, value=None, step=1, **shared)

    def spell_out(self, settled: Mapping[str, str]) -> None:
        for name, text in settled.items():
            if text not in (UNUSED, ALL_LAYERS):
                link.spell_out(self.prefix + name, text)


def as_flags(given: Mapping[str, Any]) -> dict[str, Any]:
    return {**given, "checkpointing": {"on": True, "off": False}.get(given["checkpointing"])}


def placeholders(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        **{name: UNUSED if value is None else str(value) for name, value in values.items()},
        "layers": str(values["layers"] or ALL_LAYERS),
        "checkpointing": "on" if values["checkpointing"] else "off",
    }
