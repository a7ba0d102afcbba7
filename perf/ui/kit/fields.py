"""A command's flags as a grid of fields, each a link parameter. An empty one shows what it comes to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import streamlit as st

from perf.formats import escape_markdown
from perf.spec.setting import Setting, as_text
from perf.ui.kit import link

FIELDS_IN_A_ROW = 4
SWITCH = {"on": True, "off": False}


@dataclass(frozen=True)
class Form:
    prefix: str
    settings: Mapping[str, Setting]

    def parameters(self) -> list[str]:
        return [self.prefix + name for name in self.settings]

    def read(self) -> dict[str, Any]:
        """The flags that the link gives."""
        values = {name: self._read(self.prefix + name, setting) for name, setting in self.settings.items()}
        return {name: value for name, value in values.items() if value is not None}

    def _read(self, parameter: str, setting: Setting) -> Any:
        if setting.several:
            return ",".join(link.values(parameter)) or None
        if setting.kind is bool:
            return link.one(parameter, SWITCH.__getitem__, SWITCH)
        if setting.choices:
            return link.choice(parameter, setting.choices)
        return link.one(parameter, str) if setting.kind is str else link.number(parameter, setting.kind)

    def as_parameters(self, flags: Mapping[str, Any]) -> dict[str, list[str]]:
        known = {name: value for name, value in flags.items() if name in self.settings and value is not None}
        return {
            self.prefix + name: value.split(",") if self.settings[name].several else [as_text(value)]
            for name, value in known.items()
        }

    def spell_out(self, flags: Mapping[str, Any]) -> None:
        for parameter, texts in self.as_parameters(flags).items():
            link.spell_out(parameter, texts)

    def names(self, *, prominent: bool, without: Sequence[str]) -> list[str]:
        return [
            n for n, setting in self.settings.items() if setting.prominent == prominent and n not in without
        ]

    def draw(self, names: Sequence[str], given: Mapping[str, Any], settled: Mapping[str, Any]) -> None:
        for index, name in enumerate(names):
            if index % FIELDS_IN_A_ROW == 0:
                columns = st.columns(FIELDS_IN_A_ROW)
            with columns[index % FIELDS_IN_A_ROW]:
                self.draw_one(name, given, settled)

    def draw_one(
        self, name: str, given: Mapping[str, Any], settled: Mapping[str, Any], **options: Any
    ) -> None:
        """`options` go to the widget."""
        setting, value = self.settings[name], given.get(name)
        shared: dict[str, Any] = {
            "label": setting.title,
            "help": escape_markdown(setting.help),
            "placeholder": _placeholder(name, settled),
        }
        if setting.kind in (int, float):
            step: dict[str, Any] = {"step": 1} if setting.kind is int else {"step": 0.05, "format": "%g"}
            st.number_input(value=None, **step | shared | link.bound(self.prefix + name, value) | options)
            return
        chosen = self.as_parameters({name: value}).get(self.prefix + name, [])
        shared |= {"options": list(dict.fromkeys([*offered(setting), *chosen]))}
        shared |= link.bound(self.prefix + name, chosen if setting.several else next(iter(chosen), None))
        if setting.several:
            st.multiselect(**shared | options)
        else:
            st.selectbox(index=None, accept_new_options=is_open(setting), **shared | options)


def offered(setting: Setting) -> list[str]:
    return list(map(str, SWITCH if setting.kind is bool else setting.choices or setting.suggestions))


def is_open(setting: Setting) -> bool:
    """Whether it takes other values than those offered."""
    return not setting.choices and setting.kind is not bool


def _placeholder(name: str, settled: Mapping[str, Any]) -> str:
    if name not in settled:
        return "Default"
    if settled[name] is None:
        return "all" if name == "layers" else "not used"
    return as_text(settled[name]).replace(",", ", ")
