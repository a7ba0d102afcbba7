"""Which files belong together: a run's output folder, or a log and the configs beside it."""

import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import polars as pl
import pyarrow as pa

from perf.errors import InputError
from perf.importers import names, recognise
from perf.importers.formats import model_configs
from perf.importers.parsed import NoFigure, Options, ParsedFile, frame_of
from perf.record_format import RECORD_NAME

# What is looked at in a folder. Weights, and training_args.bin, are never opened.
TRAINERS = ("trainer_state", "trainer_log", "logging", "all_results", "train_results")  # the best first
LOG = re.compile(r".*\.(log|out|jsonl)|log.*\.txt|.*log\.txt|events\.out\.tfevents\..*")
NO_RESULTS = "tokenizer|vocab|special_tokens|added_tokens|generation_|model\\."
WANTED = re.compile(rf"{LOG.pattern}|(?!{NO_RESULTS}).*\.(json|csv)")
MAX_CONFIG_BYTES, MAX_FILES = 2**20, 10_000
OF_ANY_FILE = r"^(batch|global_batch|grad_accum|num_gpus|precision|assumed:seq_len|tag:trainer_summary)$"
MIXED = (
    "These are the files of several runs, and it is not clear which config or log is whose. Give each run's "
    "folder, one at a time. Nothing was stored."
)


@dataclass(frozen=True)
class File:
    path: PurePath
    in_folder: bool = False  # it was found, and not named
    upload: BinaryIO | None = None
    batch: int = 0  # of uploads. A browser does not tell where a folder is, so two may have one path

    def open(self) -> AbstractContextManager[BinaryIO]:
        return nullcontext(self.upload) if self.upload else Path(self.path).open("rb")


@dataclass
class Source:
    """What gives one `ParsedFile`. Several `files` are accounts of the same run, the most wanted first."""

    name: str
    files: list[File]
    configs: list[File] = field(default_factory=list)
    optional: bool = False  # it was found in a folder, and may be no result at all


def on_disk(paths: Iterable[Path]) -> list[File]:
    files = []
    for path in paths:
        found = sorted(inner for inner in path.rglob("*") if WANTED.fullmatch(inner.name) and inner.is_file())
        if path.is_dir() and not 0 < len(found) <= MAX_FILES:
            held = names.listed(sorted(inner.name for inner in path.iterdir()), 12) or "nothing"
            problem = f"over {MAX_FILES:,} files" if found else f"no log or results. It holds {held}"
            raise InputError(f"{path} has {problem}. Nothing was stored.")
        files += [File(inner.absolute(), in_folder=path.is_dir()) for inner in found or [path]]
    return list(dict.fromkeys(files))


def gather(files: Iterable[File]) -> list[Source]:
    by_folder: dict[tuple[PurePath, bool, int], list[File]] = defaultdict(list)
    for file in files:
        if not file.in_folder or WANTED.fullmatch(file.path.name):
            by_folder[_run_folder(file), file.in_folder, file.batch].append(file)
    sources, seen = [], Counter[str]()
    for (folder, is_whole, _), own in by_folder.items():
        if len({file.path for file in own}) < len(own) and (is_whole or any(map(_config, own))):
            raise InputError(MIXED)
        sources += _of_a_folder(folder, own) if is_whole else _of_named_files(own)
    for source in sources:
        seen[source.name] += 1
        if seen[source.name] > 1:
            source.name += f" ({seen[source.name]})"
    return sources


def _of_named_files(files: list[File]) -> list[Source]:
    configs = [file for file in files if _config(file)]
    if len({model_configs.kind(_config(file)) for file in configs}) < len(configs):
        raise InputError(MIXED)
    results = [file for file in files if file not in configs] or configs
    return [Source(_name(file), [file], configs) for file in results]


def _of_a_folder(folder: PurePath, files: list[File]) -> list[Source]:
    # The record knows what ran, where the Trainer's files would pass a fused run for PEFT's.
    if records := [file for file in files if file.path.name == RECORD_NAME]:
        return [Source(_name(file), [file]) for file in records]
    latest = max(map(_checkpoint, files))
    files = sorted((file for file in files if _checkpoint(file) in (0, latest)), key=_checkpoint)
    configs = [file for file in files if file.path.name in model_configs.FILES and _config(file)]
    if trainers := [file for name in TRAINERS for file in files if file.path.stem == name]:
        logs = [file for file in files if file not in trainers and LOG.fullmatch(file.path.name)]
        return [Source(folder.name, [*trainers, *logs], configs)]
    results = [file for file in files if file not in configs] or configs[:1]
    return [Source(_name(file), [file], configs, optional=True) for file in results]


def _name(file: File) -> str:
    """With its folder, where every run has a file of that name."""
    is_common = file.in_folder or file.path.stem in TRAINERS
    return str(PurePath(*file.path.parts[-2:])) if is_common else file.path.name


def _run_folder(file: File) -> PurePath:
    """The Trainer's subfolders belong to the run above them."""
    inner = r"checkpoint-\d+|runs|logs" if "tfevents" in file.path.name else r"checkpoint-\d+"
    for folder in file.path.parents[:2] if file.in_folder else ():
        if re.fullmatch(inner, folder.name) and folder.parent.name:
            return folder.parent
    return file.path.parent


def _checkpoint(file: File) -> int:
    return int(found[1]) if (found := re.fullmatch(r"checkpoint-(\d+)", file.path.parent.name)) else 0


def _config(file: File) -> dict[str, Any]:
    with suppress(OSError, ValueError, RecursionError), file.open() as opened:
        if opened.seek(0, io.SEEK_END) <= MAX_CONFIG_BYTES:
            opened.seek(0)
            document = json.loads(opened.read())
            if model_configs.kind(document) and not any("per_second" in key for key in document):
                return dict(document)
    return {}


def read(source: Source, options: Options) -> ParsedFile:
    accounts, problems = list[tuple[str, ParsedFile]](), list[InputError]()
    for file in source.files:
        try:
            with file.open() as opened:
                accounts.append((file.path.name, recognise.read(opened, options)))
        except OSError as error:
            problems.append(
                InputError(f"it cannot be read: {error.strerror or 'save a pipe as a file first'}")
            )
        except InputError as error:
            if source.name == file.path.parent.name or len(source.files) > 1:
                error.args = (f"of its {file.path.name}, {error}",)
            problems.append(error)
        except (pa.ArrowException, pl.exceptions.PolarsError, OverflowError) as error:
            problems.append(InputError(f"{file.path.name} has a value of the wrong kind: {error}"))
    if not accounts:
        raise min(problems, key=lambda problem: isinstance(problem, NoFigure))
    # Steps are better than a whole run's average, which includes the warm-up.
    name, parsed = max(accounts, key=lambda account: ("time_ms" in account[1].rows, "n" in account[1].rows))
    if name not in source.name:
        parsed.format = f"a run's folder, whose {name} is {parsed.format}"
    if unused := [other for other, _ in accounts if other != name and LOG.fullmatch(other)]:
        parsed.notes.append(f"Taken to be of the same run, unless you name them: {names.listed(unused)}.")
    if options.mapping and not parsed.is_mapped:
        parsed.notes.append("--map does not apply to this format.")
    others = [other.rows.select(OF_ANY_FILE) for _, other in accounts if len(other.rows) == 1]
    if source.configs and not parsed.is_table and "source" not in parsed.rows:
        configs = {model_configs.kind(one): one for one in map(_config, reversed(source.configs))}
        others += [frame_of([model_configs.describe(configs[kind])]) for kind in sorted(configs)]
        parsed.notes.append(f"The workload is from {' and '.join(sorted(configs))}.")
    for other in others:
        lacking = [column for column in other if column.name not in parsed.rows]
        parsed.rows = parsed.rows.with_columns(pl.lit(one[0], one.dtype).alias(one.name) for one in lacking)
    return parsed
