"""From a fine-tuner's own training configs to the flags of `run`. Nothing that a file names is executed."""

import json
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from perf.errors import InputError
from perf.workload.configs.file import Choice, ConfigFile
from perf.workload.configs.other_keys import NAME_THE_FLAGS, note_other_keys
from perf.workload.configs.tools import TOOLS
from perf.workload.implementations import FULL_TRAINING
from perf.workload.lengths import FULL_LENGTH
from perf.workload.presets import PRESETS
from perf.workload.request import inapplicable
from perf.workload.setting import KIND_IN_WORDS, as_text, flag
from perf.workload.settings import ONLY_FOR_ADAPTERS, WORKLOAD_SETTINGS

MAX_BYTES = 2**20
# Each alias can multiply a file's size.
MAX_ALIASES = 24
FALLBACK_PRESET = "typical"
KNOWN = (
    "PEFT's adapter_config.json, ms-swift's args.json, "
    "or the YAML of axolotl, LLaMA-Factory, TRL or torchtune"
)
TAKEN, ASSUMED, OVERRIDDEN, NOT_MODELLED = "Taken", "Assumed", "Overridden", "Not modelled"
TRUTHS = {"true": True, "false": False}


class Finding(NamedTuple):
    status: str
    setting: str
    detail: str


class Reading(NamedTuple):
    flags: dict[str, Any]
    findings: list[Finding]
    heading: str
    tool: str  # of the last file that is a trainer's

    def in_brief(self) -> str:
        left_out = "; ".join(one.setting for one in self.findings if one.status == NOT_MODELLED)
        return f"{self.heading} Not modelled: {left_out or 'nothing'}. --detail shows how it was read."

    def lines(self, status: str) -> list[str]:
        return [f"{one.setting} ({one.detail})" for one in self.findings if one.status == status]

    def __str__(self) -> str:
        lines = [self.heading]
        for status in (TAKEN, OVERRIDDEN, ASSUMED, NOT_MODELLED):
            if found := self.lines(status):
                lines += [f"{status}:", *(f"  {line}" for line in found)]
        return "\n".join(lines)


def load(paths: Iterable[Path]) -> list[ConfigFile]:
    """An adapter's folder stands for its adapter_config.json."""
    files = []
    for path in (path / "adapter_config.json" if path.is_dir() else path for path in paths):
        try:
            with path.open("rb") as opened:
                files.append(parse(path.name, opened.read(MAX_BYTES + 1)))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    return files


def parse(name: str, content: bytes) -> ConfigFile:
    if len(content) > MAX_BYTES:
        raise InputError(f"{name} is over {MAX_BYTES >> 20} MiB, too large for a training config.")
    is_json = name.lower().endswith(".json")
    if name.lower().endswith(".sh"):
        raise InputError(f"{name} is a shell script, which is not read. Give {KNOWN}.")
    try:
        document = json.loads(content) if is_json else _yaml(content)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{name} is not {'JSON' if is_json else 'plain YAML'}: {cause}. Give {KNOWN}."
        ) from error

    file = ConfigFile(name, document if isinstance(document, dict) else {})
    tool = next((tool for tool in TOOLS if tool.wrote(file)), None)
    if tool is None:
        hint = (
            "It is a model's own config: give its folder as the model."
            if file.has("architectures")
            else NAME_THE_FLAGS
        )
        raise InputError(f"{name} is not a training config that is known here. Give {KNOWN}. {hint}")
    file.tool = tool.title
    _fill_references(file.values)
    tool.read(file)
    note_other_keys(file)
    return file


def _yaml(content: bytes) -> Any:
    if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content)) > MAX_ALIASES:
        raise ValueError(f"it has more than {MAX_ALIASES} aliases")
    return yaml.safe_load(content)


def _fill_references(values: dict[str, Any]) -> None:
    """torchtune writes ${key} for another key's value. Its resolvers, such as ${oc.env:X}, stay text."""
    for key, value in values.items():
        if isinstance(value, str) and (reference := re.fullmatch(r"\$\{([\w.]+)\}", value)):
            values[key] = values.get(reference[1], value)


def apply(files: Sequence[ConfigFile], flags: Mapping[str, Any], for_plan: bool = False) -> Reading:
    """Flags come before what files state, a later file first; then a named preset, then tools' defaults."""
    given = {name: value for name, value in flags.items() if value is not None}
    preset = given.get("preset", FALLBACK_PRESET)
    by_preset = PRESETS[preset].settings if preset in PRESETS else {}
    chosen: dict[str, tuple[str, ConfigFile, Choice]] = {}
    for file in files:
        defaults = {n: c for n, c in file.defaults.items() if "preset" not in given or n not in by_preset}
        chosen |= {name: (ASSUMED, file, choice) for name, choice in defaults.items()}
    for file in files:
        chosen |= {name: (TAKEN, file, choice) for name, choice in file.stated.items()}

    result: dict[str, Any] = {"preset": preset}
    findings = []
    if for_plan:
        _refuse_what_is_not_planned_for(files)
        for name, (value, source) in (entry for file in files for entry in file.planned.items()):
            result[name] = value
            findings.append(Finding(OVERRIDDEN if name in given else TAKEN, _pair(name, value), source))
        given = {"phase": "step"} | given  # a config describes whole steps
    unused = set(inapplicable(given))
    if (result | given).get("impl") == FULL_TRAINING:
        unused |= ONLY_FOR_ADAPTERS
    for name in (name for name in WORKLOAD_SETTINGS if name not in unused):
        if name in given and name in chosen:
            findings.append(Finding(OVERRIDDEN, name, f"{flag(name)} is given"))
        elif name in chosen:
            status, file, choice = chosen[name]
            result[name] = _typed(name, file, choice)
            source = f"{choice.source}, of {file.name}" if len(files) > 1 else choice.source
            findings.append(Finding(status, _pair(name, result[name]), source))
        elif name not in given:
            findings += _unstated(name, preset, by_preset)
    omissions = [
        one for file in files for one in file.not_modelled if one.in_a_plan == "noted" or not for_plan
    ]
    findings += [Finding(NOT_MODELLED, one.what, one.why) for one in omissions]
    if (by_preset | given).get("lengths", FULL_LENGTH) == FULL_LENGTH:
        why = "every sequence has the full length, which is often only a cap; --lengths changes that"
        findings.append(Finding(ASSUMED, "no padding", why))
    heading = " ".join(f"{file.name} is a config of {file.tool}." for file in files)
    tools = [file.tool for file in files if file.tool != "PEFT"]
    return Reading(result | given, findings, heading, tools[-1] if tools else "")


def _refuse_what_is_not_planned_for(files: Sequence[ConfigFile]) -> None:
    for file in files:
        for what, why, in_a_plan in file.not_modelled:
            if in_a_plan == "refused":
                raise InputError(f"{file.name} cannot be planned for, because of {what}: {why}.")


def _unstated(name: str, preset: str, by_preset: Mapping[str, Any]) -> list[Finding]:
    if name == "loss_tokens" and by_preset.get(name, 0) >= by_preset.get("seq_len", 1):
        return [Finding(ASSUMED, "loss on every token", f"the {preset} preset")]
    if name in by_preset:
        return [Finding(ASSUMED, _pair(name, by_preset[name]), f"the {preset} preset")]
    said = {
        "model": ("this machine's default model", "none is named"),
        "phase": ("phase gradient", "forward and backward; the step phase adds the optimizer"),
        "quantization": ("quantization none", "unless the model's own config says otherwise"),
    }
    return [Finding(ASSUMED, *said[name])] if name in said else []


def _pair(name: str, value: Any) -> str:
    return f"{name} {as_text(value)}"


def _typed(name: str, file: ConfigFile, choice: Choice) -> Any:
    """Numbers may be quoted, and YAML reads 5e-2 as text. A model is left for `run` to look up."""
    setting, value = WORKLOAD_SETTINGS[name], choice.value
    place = f"In {file.name}, {choice.source}"
    try:
        if not isinstance(value, str | int | float):
            raise ValueError(value)
        text = str(value).strip().removesuffix(".0" if setting.kind is int else "")
        value = TRUTHS[text.lower()] if setting.kind is bool else setting.kind(text)
        return value if name == "model" else setting.checked(value)
    except InputError as error:
        raise InputError(f"{place} cannot be used: {error}") from error
    except (ValueError, KeyError):
        raise InputError(
            f"{place} must be {KIND_IN_WORDS[setting.kind]}, not {reprlib.repr(value)}."
        ) from None
