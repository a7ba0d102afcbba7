"""The one error that the command line and the dashboard show without a traceback."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

ERROR_PREFIX = "Error: "


class InputError(ValueError):
    """Something that the user asked for cannot be done; the message says why."""


def close_names(name: str, known: Iterable[str]) -> list[str]:
    """Those that it is a part of, or else those spelt alike: A100 is meant as A100 40GB, and not as H100."""
    name, by_lowercase = name.lower(), {option.lower(): option for option in known}
    longer = [option for option in by_lowercase if len(name) > 2 and name in option]
    return [by_lowercase[match] for match in longer or get_close_matches(name, by_lowercase, cutoff=0.5)]


def unknown_name(kind: str, name: str, known: Collection[str], detail: str = "") -> InputError:
    """An error that offers the close names, or all of them when none is close."""
    close = close_names(name, known)
    offer = f"Did you mean {', '.join(close)}?" if close else f"Choose from {', '.join(known)}."
    return InputError(f"Unknown {kind} {name!r}. {offer} {detail}".rstrip())


def last_error(log: str) -> str | None:
    """The InputError that ended a command, from what it wrote to standard error."""
    _, found, message = f"\n{log}".rpartition(f"\n{ERROR_PREFIX}")
    return message.strip() if found else None
