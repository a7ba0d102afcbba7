"""From a fine-tuner's own training configs to the flags of `run`. Nothing that a file names is executed."""

import json
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from perf.errors import InputError
from perf.record_format import RECORD_NAME, VERSION_KEY
from perf.workload.configs import record
from perf.workload.configs.file import Choice, ConfigFile
from perf.workload.configs.other_keys import NAME_THE_FLAGS, note_other_keys
from perf.workload.configs.sharding import SHARDING_FLAGS
from perf.workload.configs.tools import TOOLS
from perf.workload.implementations import FULL_TRAINING
from perf.workload.lengths import FULL_LENGTH
from perf.workload.presets import PRESETS
from perf.workload.request import inapplicable
from perf.workload.setting import KIND_IN_WORDS, as_text, flag
from perf.workload.settings import FUSED_LOSS, ONLY_FOR_ADAPTERS, WORKLOAD_SETTINGS

MAX_BYTES = 2**20
# Each alias can multiply a file's size.
MAX_ALIASES = 24
FALLBACK_PRESET = "typical"
KNOWN = (
    f"{RECORD_NAME}, PEFT's adapter_config.json, ms-swift's args.json, "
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
    model_config: str | None = None  # as JSON, of a recorded model that the catalog lacks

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
    files = []
    for path in map(_file_of, paths):
        try:
            with path.open("rb") as opened:
                files.append(parse(path.name, opened.read(MAX_BYTES + 1)))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    return files


def _file_of(path: Path) -> Path:
    """A folder stands for its record, which says more, or else for its adapter's config."""
    if not path.is_dir():
        return path
    return path / (RECORD_NAME if (path / RECORD_NAME).exists() else "adapter_config.json")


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
    if file.has(VERSION_KEY):
        return record.read(name, document)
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
        _refuse_what_is_not_planned_for(files, given)
        given = {"phase": "step"} | given  # a config describes whole steps
    method = files[-1].method
    if "method" in given:
        findings.append(Finding(OVERRIDDEN, "method", "--method is given"))
    elif for_plan or method.value != FULL_TRAINING:
        result["method"] = method.value
        findings.append(Finding(TAKEN, _pair("method", method.value), method.source))
    if (key := next((file.packed_by for file in files if file.packed_by), None)) and "lengths" in given:
        if "examples" in given:
            raise InputError(f"With {key}, a sequence holds many examples. Give the budget as --tokens.")
        findings.append(
            Finding(OVERRIDDEN, f"--lengths {given.pop('lengths')}", f"{key} fills every sequence")
        )
    unused = set(inapplicable(given))
    if FULL_TRAINING in ((result | given).get("method"), given.get("impl")):
        unused |= ONLY_FOR_ADAPTERS
    # Liger brings its own loss, so a flag for either replaces what a file says of both.
    if given.get("loss", FUSED_LOSS) != FUSED_LOSS or given.get("liger"):
        unused |= {"liger", "loss"} - given.keys()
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
    if for_plan:
        for name, (value, source, _) in _planned(files, result | given, unused).items():
            result[name] = value
            findings.append(Finding(OVERRIDDEN if name in given else TAKEN, _pair(name, value), source))
    omissions = [
        one for file in files for one in file.not_modelled if one.in_a_plan != "modelled" or not for_plan
    ]
    findings += [Finding(NOT_MODELLED, one.what, one.why) for one in omissions]
    if "lengths" not in result and (by_preset | given).get("lengths", FULL_LENGTH) == FULL_LENGTH:
        why = "every sequence has the full length, which is often only a cap; --lengths changes that"
        findings.append(Finding(ASSUMED, "no padding", why))
    heading = " ".join(f"{file.name} is a config of {file.tool}." for file in files)
    tools = [file.tool for file in files if file.tool != "PEFT"]
    model_config = chosen["model"][1].model_config if "model" in chosen and "model" not in given else None
    return Reading(result | given, findings, heading, tools[-1] if tools else "", model_config)


def _planned(files: Sequence[ConfigFile], flags: Mapping[str, Any], unused: Set[str]) -> dict[str, Choice]:
    """A flag that names one kind of sharding replaces the other kind too."""
    planned = {name: choice for file in files for name, choice in file.planned.items()}
    replaced = set(SHARDING_FLAGS) if flags.keys() & SHARDING_FLAGS else set()
    job = {name: choice.value for name, choice in planned.items()} | dict(flags)
    return {
        name: choice
        for name, choice in planned.items()
        if name not in {*unused, *replaced} and choice.holds(job)
    }


def _refuse_what_is_not_planned_for(files: Sequence[ConfigFile], given: Mapping[str, Any]) -> None:
    for file in files:
        for what, why, in_a_plan, settled_by in file.not_modelled:
            if in_a_plan == "refused" and not given.keys() & settled_by:
                remedy = f" Give {' or '.join(map(flag, settled_by))}." if settled_by else ""
                raise InputError(f"{file.name} cannot be planned for, because of {what}: {why}.{remedy}")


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
