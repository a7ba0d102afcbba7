"""A command's flags as a grid of fields, each a link parameter. An empty one shows what it comes to."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import streamlit as st

from perf.errors import InputError
from perf.estimate.wording import count
from perf.formats import escape_markdown
from perf.ui.kit import link
from perf.ui.kit.text import title_of
from perf.workload import numbers
from perf.workload.request import inapplicable, with_loss_in_the_sequence
from perf.workload.setting import Row, Setting, as_text, flag

FIELDS_IN_A_ROW = 4
SWITCH = {"on": True, "off": False}


@dataclass(frozen=True)
class Form:
    prefix: str
    settings: Mapping[str, Setting]

    def parameters(self) -> list[str]:
        return [self.prefix + name for name in self.settings]

    def read(self) -> dict[str, Any]:
        """The flags that the link gives. A preset or a config may have filled in some that do not apply."""
        values = {name: self._read(self.prefix + name, setting) for name, setting in self.settings.items()}
        given = {name: value for name, value in values.items() if value is not None}
        given = with_loss_in_the_sequence(given)
        unused = inapplicable({"phase": "step"} | given)
        return {name: value for name, value in given.items() if name not in unused}

    def _read(self, parameter: str, setting: Setting) -> Any:
        if setting.several:
            return ",".join(link.values(parameter)) or None
        if setting.kind is bool:
            return link.one(parameter, SWITCH.__getitem__, SWITCH)
        if setting.choices:
            return link.choice(parameter, setting.choices)
        if setting.kind is str:
            return link.one(parameter, str)
        with suppress(InputError):  # `require_numbers` says so
            return link.one(parameter, str) and setting.number(link.values(parameter)[-1])
        return None

    def require_numbers(self) -> None:
        """A field that cannot be read must not stand for its default."""
        for name, setting in self.settings.items():
            for text in link.values(self.prefix + name)[-1:] if setting.kind in numbers.READERS else ():
                try:
                    setting.number(text)
                except InputError as error:
                    raise InputError(f"{flag(name)}: {error}") from error

    def with_titles(self, message: str) -> str:
        """A message about flags, as one about fields. A command that it ends on stays as it is."""
        titles = {flag(name): f"“{setting.title}”" for name, setting in self.settings.items()}
        titles |= {flag(f"no_{name}"): f"{titles[flag(name)]} off" for name in self.settings}
        words, *command = message.partition(": dorabench ")
        return "".join([re.sub(r"--[\w-]+", lambda found: titles.get(found[0], found[0]), words), *command])

    def as_parameters(self, flags: Mapping[str, Any]) -> dict[str, list[str]]:
        known = {name: value for name, value in flags.items() if name in self.settings and value is not None}
        return {
            self.prefix + name: value.split(",") if self.settings[name].several else [as_text(value)]
            for name, value in known.items()
        }

    def names(self, *, prominent: bool, without: Sequence[str]) -> list[str]:
        return [
            n for n, setting in self.settings.items() if setting.prominent == prominent and n not in without
        ]

    def draw(self, names: Sequence[str], given: Row, settled: Row, resets: Sequence[str] = ()) -> None:
        for name in in_a_grid(names):
            self.draw_one(name, given, settled, resets)

    def draw_one(
        self, name: str, given: Row, settled: Row, resets: Sequence[str] = (), **options: Any
    ) -> None:
        """A change clears the parameters in `resets`. `options` go to the widget."""
        setting, value, parameter = self.settings[name], given.get(name), self.prefix + name
        if name == "seq_len" and value == given.get("loss_tokens"):  # a loss on every token stays so
            resets = [*resets, f"{self.prefix}loss_tokens"]
        shared: dict[str, Any] = {
            "label": setting.title,
            "help": escape_markdown(setting.help),
            "placeholder": _placeholder(name, settled),
            "disabled": name in inapplicable({"phase": settled.get("phase", "step"), **given}),
        }
        if is_typed(setting):
            link.text_field(parameter, resets, **shared | options)
            return
        shared |= {"format_func": title_of} if name == "impl" else {}
        chosen = self.as_parameters({name: value}).get(parameter, [])
        shared |= choosing(setting, chosen)
        shared |= link.bound(parameter, chosen if setting.several else next(iter(chosen), None), resets)
        if setting.several:
            st.multiselect(select_all=False, **shared | options)
        else:
            st.selectbox(index=None, **shared | options)


def in_a_grid(names: Sequence[str]) -> Iterator[str]:
    """What is drawn for each name goes into its own cell."""
    for index, name in enumerate(names):
        if index % FIELDS_IN_A_ROW == 0:
            columns = st.columns(FIELDS_IN_A_ROW)
        with columns[index % FIELDS_IN_A_ROW]:
            yield name


def is_typed(setting: Setting) -> bool:
    """In a list, Enter takes the first entry that resembles the text, as 64 does 4. That suits only names."""
    return not (setting.choices or setting.kind is bool or setting.name == "model")


def choosing(setting: Setting, chosen: Sequence[str]) -> dict[str, Any]:
    """The options of a widget that lists the setting's values."""
    offered = SWITCH if setting.kind is bool else setting.choices or setting.suggestions
    return {
        "options": list(dict.fromkeys([*offered, *chosen])),
        "accept_new_options": setting.name == "model",
        "filter_mode": "contains",
    }


def _placeholder(name: str, settled: Mapping[str, Any]) -> str:
    if name not in settled:
        return "Default"
    if settled[name] is None:
        return "all" if name == "layers" else "not used"
    return count(settled[name]) if name == "tokens" else as_text(settled[name]).replace(",", ", ")
