"""How a setting is declared. Its flag, form field, link parameter, sweep key and column follow from that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import UnionType
from typing import Any, get_args, get_type_hints

from perf.errors import InputError, unknown_name
from perf.workload import numbers

Row = Mapping[str, Any]
KIND_IN_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


@dataclass(frozen=True)
class Setting:
    title: str
    help: str
    default: Any = None
    gpu_default: Any = None  # where a GPU's differs from a CPU's
    choices: Sequence[str] = ()
    suggestions: Sequence[Any] = ()  # what a form offers, where other values are allowed too
    several: bool = False  # the value is a comma-separated list
    maximum: int | None = None
    is_count: bool = False  # a large number, such as 1B or 50,000
    parse: Callable[[Any], Any] | None = None  # gives the one spelling of a value, or raises InputError
    not_for: Sequence[str] = ()  # the kinds of workload in which it has no meaning
    prominent: bool = False  # a form shows it without being asked for more
    label: Callable[[Row], object] | None = None  # how it reads in a stored row's description, if at all
    label_order: int = 0
    # Older rows lack its column, and had its default. So that their ids hold, the default never enters an id.
    added_later: bool = False
    name: str = ""  # of the flag; by default the column's

    # These are read off the annotation, by `declared_in`.
    column: str = ""
    kind: type = str
    optional: bool = False

    def checked(self, value: Any) -> Any:
        if self.parse:
            return self.parse(value)
        if self.choices and value not in self.choices:
            raise unknown_name(self.name.replace("_", " "), value, self.choices)
        if self.kind is int and value < 1:
            raise InputError(f"{flag(self.name)} must be at least 1, not {value}.")
        if self.maximum and value > self.maximum:
            raise InputError(f"{flag(self.name)} must be at most {self.maximum:,}, not {value:,}.")
        return value

    def number(self, text: str) -> float:
        return (numbers.count if self.is_count else numbers.READERS[self.kind])(text)

    def unused_value(self) -> Any:
        """What a workload holds where this setting has no meaning."""
        return self.default if self.added_later else None if self.optional else self.kind()


def declared_in(owner: type) -> dict[str, Setting]:
    """By flag name, from a class whose fields are `Annotated[type, Setting(...)]`."""
    settings = {}
    for column, annotation in get_type_hints(owner, include_extras=True).items():
        kind, setting = get_args(annotation)
        optional = isinstance(kind, UnionType)
        name = setting.name or column
        kind = get_args(kind)[0] if optional else kind
        settings[name] = replace(setting, name=name, column=column, kind=kind, optional=optional)
    return settings


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_text(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def flags_of(values: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif value is not None:
            words += [flag(name), str(value)]
    return words
