"""Controls whose state lives in the URL, and nowhere else.

Streamlit's own binding drops values that it does not know, and writes labels instead of values.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import streamlit as st

from perf.errors import close_names
from perf.ui.text import code

SPEEDUP_PAGE, RUN_PAGE = "pages/speedup.py", "pages/run.py"
STREAMLITS_OWN = ("embed", "embed_options")


def values(name: str) -> list[str]:
    return list(dict.fromkeys(value for value in st.query_params.get_all(name) if value))


def parameters() -> dict[str, list[str]]:
    return {name: values(name) for name in st.query_params if values(name)}


def warn_of_unknown(name: str, value: str, known: Iterable[str], consequence: str) -> None:
    close = " or ".join(map(code, close_names(value, known)))
    hint = f" Did you mean {close}?" if close else ""
    st.warning(f"Unknown {name} {code(value)} in this link: {consequence}.{hint}", icon=":material/link_off:")


def warn_of_unknown_parameters(known: Sequence[str]) -> None:
    for name in st.query_params:
        if name not in (*known, *STREAMLITS_OWN):
            warn_of_unknown("parameter", name, known, "it has no effect")


def one(name: str, parse: Callable[[str], Any], known: Iterable[str] = ()) -> Any:
    """The parameter's value, or None. `parse` raises ValueError or KeyError at what it cannot use."""
    *surplus, last = values(name) or [""]
    if surplus:
        st.warning(f"This link gives {name} more than once: {code(last)} is used, not {code(surplus[0])}.")
    try:
        return parse(last) if last else None
    except (ValueError, KeyError):
        warn_of_unknown(name, last, known, "the default is used instead")
        return None


def choice(name: str, options: Mapping[str, Any] | Iterable[str]) -> Any:
    return one(name, {option: option for option in options}.__getitem__, options)


def several(name: str, options: Iterable[str]) -> list[str]:
    for value in values(name):
        if value not in options:
            warn_of_unknown(name, value, options, "it matches nothing")
    return values(name)


def bound(name: str, value: Any) -> dict[str, Any]:
    """The arguments that make a widget show `value`, and write each change to the parameter `name`."""
    st.session_state[name] = value
    return {"key": name, "on_change": _write, "args": (name,)}


def _write(name: str) -> None:
    value = st.session_state[name]
    if value is None or value == []:
        st.query_params.pop(name, None)
    else:
        st.query_params[name] = value if isinstance(value, list) else str(value)
