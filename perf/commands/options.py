"""The options that several commands take."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from typer import Option

from perf.formats import Format
from perf.spec.setting import Setting

FormatOption = Annotated[Format, Option("--format", help="How to print the rows.")]
Command = Callable[..., None]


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
    return Annotated[setting.kind | None, Option(help=setting.help)]
