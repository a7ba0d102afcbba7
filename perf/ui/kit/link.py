"""Controls whose state lives in the URL, and nowhere else.

Streamlit's own binding drops values that it does not know, and writes labels instead of values.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

import streamlit as st

from perf.errors import InputError, close_names
from perf.store.runs import FILTERED
from perf.ui.kit.text import caution, code

CUT_OFF, DIGEST, FORMULA, METHOD = "until", "rows", "formula", "method"
# These hold across pages. Any other parameter belongs to one page, and a link carries it only if it names it.
SHARED = (*FILTERED, CUT_OFF, FORMULA, METHOD)
STREAMLITS_OWN = ("embed", "embed_options")


def begin(url_path: str) -> None:
    st.session_state.update(_page=url_path, _shown={}, _opening={}, _subject={}, _warnings={})
    # A rerun brings the browser's URL, which may not have heard of the latest changes yet.
    for name, (texts, resets) in list(st.session_state.get("_undrawn", {}).items()):
        if values(name) != texts:
            _set(name, texts, resets)


def end() -> None:
    st.session_state.pop("_undrawn", None)


def page() -> str:
    return str(st.session_state.get("_page", ""))


def urls(targets: Iterable[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """For each page's path and parameters, with the shared ones, under the visitor's own address."""
    root, shared = (st.context.url or "").rstrip("/").removesuffix(f"/{page()}"), carrying()
    return [
        f"{root}/{path}?{urlencode(sorted(_as_texts({**shared, **query}).items()), doseq=True)}".rstrip("?")
        for path, query in targets
    ]


def carrying(**changes: Any) -> dict[str, list[str]]:
    """The shared parameters, and these. None removes one."""
    return _as_texts({name: values(name) for name in SHARED} | changes)


def page_link(script: str, label: str, icon: str, /, **changes: Any) -> None:
    st.page_link(script, label=label, icon=f":material/{icon}:", query_params=carrying(**changes))


def of_result(row: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters that name a stored result."""
    return {"run": row["run_id"], "workload": row["workload_id"], "hardware": row.get("gpu")}


def about(query: Mapping[str, Any]) -> None:
    """Names the job or the result that this page shows, which the menu and a shared link then carry."""
    st.session_state["_subject"] = _as_texts(query)


def subject() -> dict[str, list[str]]:
    return dict(st.session_state["_subject"])


def spell_out(name: str, value: Any) -> None:
    """Make a shared link carry `value`."""
    if texts := _texts(value):
        st.session_state.setdefault("_shown", {})[name] = texts


def parse_moment(text: str) -> datetime:
    """In UTC, as results are."""
    moment = datetime.fromisoformat(text)
    if not 1970 < moment.year < 9999:
        raise ValueError(text)
    return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment


def cut_off() -> datetime | None:
    try:
        return parse_moment(values(CUT_OFF)[-1])
    except (IndexError, ValueError):
        return None


def drop_cut_off() -> None:
    for name in (CUT_OFF, DIGEST):
        st.query_params.pop(name, None)


def values(name: str) -> list[str]:
    texts = st.query_params.get_all(name) or st.session_state.get("_opening", {}).get(name, [])
    return list(dict.fromkeys(filter(None, texts)))


def open_on(opening: Mapping[str, Any]) -> None:
    """Act as if the link had these parameters. They enter it once the visitor changes one of them."""
    st.session_state["_opening"] = {name: _texts(value) for name, value in opening.items()}


def spelled_out() -> dict[str, list[str]]:
    """The link's parameters, with the defaults that the controls show and what the page is about."""
    own = {name: values(name) for name in st.query_params if name != DIGEST}
    return own | dict(st.session_state["_shown"]) | subject()


def warn_of_unknown(name: str, value: str, known: Iterable[str], consequence: str) -> None:
    close = " or ".join(map(code, close_names(value, known)))
    hint = f" Did you mean {close}?" if close else ""
    _warn(f"Unknown {name} {code(value)} in this link: {consequence}.{hint}")


def _warn(text: str) -> None:
    """Once, however often the parameter is read, and above the page, so that no row of controls is torn."""
    st.session_state["_warnings"][text] = None


def draw_warnings() -> None:
    for text in st.session_state["_warnings"]:
        st.warning(text, icon=":material/link_off:")


def warn_of_unknown_parameters(known: Sequence[str]) -> None:
    for name in st.query_params:
        if name not in (*known, *STREAMLITS_OWN):
            warn_of_unknown("parameter", name, known, "it has no effect")


def one(name: str, parse: Callable[[str], Any], known: Iterable[str] = ()) -> Any:
    """The parameter's value, or None. `parse` raises ValueError or LookupError at what it cannot use."""
    *surplus, last = values(name) or [""]
    if surplus:
        _warn(f"This link gives {name} more than once: {code(last)} is used, not {code(surplus[0])}.")
    try:
        return parse(last) if last else None
    except (ValueError, LookupError):
        warn_of_unknown(name, last, known, "the default is used instead")
        return None


def choice(name: str, options: Mapping[str, Any] | Iterable[str]) -> Any:
    return one(name, {option: option for option in options}.__getitem__, options)


def several(name: str, options: Iterable[str]) -> list[str]:
    for value in values(name):
        if value not in options:
            warn_of_unknown(name, value, options, "it matches nothing")
    return values(name)


def number(name: str, title: str, read: Callable[[str], Any]) -> Any:
    """Or None. `read` is one of `workload.numbers`."""
    try:
        return None if (text := one(name, str)) is None else read(text)
    except InputError as error:
        caution(f"{title}: {error} The default is used instead.")
        return None


def text_field(name: str, resets: Sequence[str] = (), **options: Any) -> None:
    """For numbers too: a browser's number field drops what it does not expect, and makes 250 of 2,50."""
    st.text_input(autocomplete="off", **bound(name, next(reversed(values(name)), ""), resets) | options)


def select(
    name: str, label: str, options: Mapping[str, str], default: str | None = None, resets: Sequence[str] = ()
) -> str:
    """A select box over `options`, which has a distinct label for each value."""
    value = choice(name, options) or default or next(iter(options))
    st.selectbox(label, list(options), format_func=options.__getitem__, **bound(name, value, resets))
    return str(value)


def tabs(
    name: str,
    label: str,
    options: Mapping[str, str],
    default: str,
    resets: Sequence[str] = (),
    shown: str = "",
) -> str:
    """`select` for a few options that should all be in view. `shown` overrules the link."""
    value = shown or choice(name, options) or default
    st.segmented_control(
        label,
        list(options),
        format_func=options.__getitem__,
        required=True,
        wrap=True,
        label_visibility="collapsed",
        **bound(name, value, resets),
    )
    return str(value)


def bound(name: str, value: Any, resets: Sequence[str] = ()) -> dict[str, Any]:
    """The arguments that make a widget show `value`, and write each change to the parameter `name`.

    A change also clears the parameters in `resets`, whose options depend on this one.
    """
    st.session_state[name] = value
    spell_out(name, value)
    return {"key": name, "on_change": lambda: change({name: _texts(st.session_state[name])}, resets)}


def change(changes: Mapping[str, list[str]], resets: Sequence[str] = ()) -> None:
    """For a callback. An empty list removes its parameter."""
    opening = st.session_state.get("_opening", {})
    kept = {name: texts for name, texts in opening.items() if name not in resets}
    for name, texts in (
        kept | dict(changes)
        if opening.keys() & {*changes, *(resets if METHOD in changes else ())}
        else changes
    ).items():
        st.session_state.setdefault("_undrawn", {})[name] = (texts, resets)
        _set(name, texts, resets)


def _set(name: str, texts: list[str], resets: Sequence[str]) -> None:
    for stale in (DIGEST, *resets):
        st.query_params.pop(stale, None)
    if texts:
        st.query_params[name] = texts
    else:
        st.query_params.pop(name, None)


def _as_texts(query: Mapping[str, Any]) -> dict[str, list[str]]:
    return {name: texts for name, value in query.items() if (texts := _texts(value))}


def _texts(value: Any) -> list[str]:
    several = value if isinstance(value, list | tuple) else [value]
    return [str(one) for one in several if one not in (None, "")]
