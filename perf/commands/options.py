"""The options that several commands take."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from perf.errors import InputError
from perf.formats import Format
from perf.workload import configs
from perf.workload.setting import Setting

FormatOption = Annotated[Format, Option("--format", help="How to print the rows.")]
ConfigOption = Annotated[
    list[Path] | None,
    Option("--config", help=f"A training config: {configs.KNOWN}. Repeatable; flags override it."),
]
Command = Callable[..., None]


def with_configs(flags: dict[str, Any], files: list[Path] | None) -> dict[str, Any]:
    """The flags, with what the files fill in. It says what that is."""
    if not files:
        return flags
    reading = configs.apply(configs.load(files), flags)
    print(reading, end="\n\n", file=sys.stderr)
    return reading.flags


def with_flags(settings: Mapping[str, Setting]) -> Callable[[Command], Command]:
    """Gives a command that takes `**flags` one option for each setting. Those not given are None."""

    def decorate(command: Any) -> Command:
        keyword = inspect.Parameter.KEYWORD_ONLY
        *own, _flags = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(name, keyword, default=None, annotation=_option(setting))
            for name, setting in settings.items()
        ]
        # Typer reads a command's options off these two.
        command.__signature__ = inspect.Signature([*added, *(p.replace(kind=keyword) for p in own)])
        command.__annotations__ |= {parameter.name: parameter.annotation for parameter in added}
        return command

    return decorate


def _option(setting: Setting) -> Any:
    if setting.kind is float:
        return Annotated[
            float | None, Option(help=setting.help, parser=partial(_number, setting), metavar="NUMBER")
        ]
    return Annotated[setting.kind | None, Option(help=setting.help)]


def _number(setting: Setting, text: str) -> float:
    try:
        return setting.number(text)
    except InputError as error:
        raise BadParameter(str(error)) from error
