"""Which files belong together: a run's output folder, or a log and the configs beside it."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import BinaryIO

import polars as pl
import pyarrow as pa

from perf.errors import InputError
from perf.importers import recognise
from perf.importers.formats import model_configs
from perf.importers.parsed import IDENTITY, WHERE, NoFigure, Options, ParsedFile, Record, frame_of
from perf.record_format import RECORD_NAME

# What is looked at in a folder. Weights, and training_args.bin, are never opened.
TRAINERS_FILES = (
    "trainer_state.json",
    "trainer_log.jsonl",
    "logging.jsonl",
    "all_results.json",
    "train_results.json",
)
CONFIGS = ("adapter_config.json", "config.json")
LOG = re.compile(r".*\.(log|out|jsonl)|log.*\.txt|.*log\.txt|events\.out\.tfevents\..*")
OTHER_RESULTS = re.compile(
    r"(?!tokenizer|vocab|special_tokens|added_tokens|generation_|model\.).*\.(json|csv)"
)
# The Trainer's subfolders, which belong to the run above them.
INNER_FOLDER = re.compile(r"checkpoint-\d+|runs|logs")
MAX_CONFIG_BYTES, MAX_FILES = 2**20, 10_000
WORKLOAD_OF_ANY_FILE = ("batch", "global_batch", "grad_accum", "num_gpus", "precision", "assumed:seq_len")


@dataclass(frozen=True)
class File:
    path: PurePath
    open: Callable[[], AbstractContextManager[BinaryIO]]
    in_folder: bool = False  # it was found, and not named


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
        if path.is_dir():
            found = sorted(inner for inner in path.rglob("*") if _is_wanted(inner.name) and inner.is_file())
            if not 0 < len(found) <= MAX_FILES:
                held = ", ".join(sorted(inner.name for inner in path.iterdir())[:12]) or "nothing"
                problem = f"over {MAX_FILES:,} files" if found else f"no log or results. It holds {held}"
                raise InputError(f"{path} has {problem}. Nothing was stored.")
            files += [File(inner.absolute(), _opener(inner), in_folder=True) for inner in found]
        else:
            files.append(File(path.absolute(), _opener(path)))
    return files


def uploaded(name: str, content: BinaryIO) -> File:
    """A file of an uploaded folder has its path for a name."""
    return File(PurePath(name), lambda: nullcontext(content), in_folder="/" in name)


def _opener(path: Path) -> Callable[[], AbstractContextManager[BinaryIO]]:
    def opened() -> BinaryIO:
        try:
            file = path.open("rb")
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}") from error
        if not file.seekable():
            file.close()
            raise InputError("it is a pipe. Save it as a file first")
        return file

    return opened


def _is_wanted(name: str) -> bool:
    return bool(LOG.fullmatch(name) or OTHER_RESULTS.fullmatch(name))


def gather(files: Iterable[File]) -> list[Source]:
    by_folder: dict[tuple[PurePath, bool], list[File]] = defaultdict(list)
    for file in (file for file in files if not file.in_folder or _is_wanted(file.path.name)):
        by_folder[_run_folder(file), file.in_folder].append(file)
    sources = []
    for (folder, is_whole), own in by_folder.items():
        if is_whole and (records := [file for file in own if file.path.name == RECORD_NAME]):
            # It knows what ran, where the Trainer's files would pass a fused run for PEFT's.
            sources += [Source(_name(file), [file]) for file in records]
            continue
        if is_whole:  # the folder's own files, then those of the latest checkpoint
            own.sort(key=lambda file: (file.path.parent != folder, -_checkpoint(file)))
        configs = [file for file in own if (not is_whole or file.path.name in CONFIGS) and _config(file)]
        results = [file for file in own if file not in configs]
        if not is_whole and len({"peft_type" in (_config(file) or ()) for file in configs}) < len(configs):
            raise InputError(
                "These files hold the configs of several runs, and it is not clear which is whose. Give each "
                "run's folder, or one run at a time. Nothing was stored."
            )
        trainers = [file for name in TRAINERS_FILES for file in results if file.path.name == name]
        if is_whole and trainers:
            logs = [file for file in results if file not in trainers and LOG.fullmatch(file.path.name)]
            latest = [f for f in trainers if _checkpoint(f) in (0, max(map(_checkpoint, trainers)))]
            sources.append(Source(folder.name, [*latest, *logs], configs))
        else:
            sources += [
                Source(_name(file), [file], configs, optional=is_whole) for file in results or configs
            ]
    return sources


def _name(file: File) -> str:
    """With its folder, where every run has a file of that name."""
    is_common = file.in_folder or file.path.name in TRAINERS_FILES
    return str(PurePath(*file.path.parts[-2:])) if is_common else file.path.name


def _run_folder(file: File) -> PurePath:
    if file.in_folder:
        for folder in file.path.parents[:2]:
            is_inner = folder.name.startswith("checkpoint-") or "tfevents" in file.path.name
            if is_inner and INNER_FOLDER.fullmatch(folder.name):
                return folder.parent if folder.parent.name else folder
    return file.path.parent


def _checkpoint(file: File) -> int:
    found = re.fullmatch(r"checkpoint-(\d+)", file.path.parent.name)
    return int(found[1]) if found else 0


def _config(file: File) -> dict | None:
    with suppress(ValueError, RecursionError), file.open() as opened:
        if opened.seek(0, io.SEEK_END) <= MAX_CONFIG_BYTES:
            opened.seek(0)
            document = json.loads(opened.read())
            if model_configs.recognises(document) and not any("per_second" in key for key in document):
                return dict(document)
    return None


def read(source: Source, options: Options) -> ParsedFile:
    accounts: dict[str, ParsedFile] = {}
    problems: list[InputError] = []
    for file in source.files:
        try:
            with file.open() as opened:
                accounts.setdefault(file.path.name, recognise.read(opened, options))
        except InputError as error:
            problems.append(error if len(source.files) == 1 else _within(file, error))
        except (pa.ArrowException, pl.exceptions.PolarsError, OverflowError) as error:
            problems.append(InputError(f"{file.path.name} has a value of the wrong kind: {error}"))
    if not accounts:
        raise min(problems, key=lambda problem: isinstance(problem, NoFigure))
    # Steps are better than a whole run's average, which includes the warm-up.
    name = max(accounts, key=lambda name: ("time_ms" in accounts[name].rows, "n" in accounts[name].rows))
    parsed = accounts.pop(name)
    for other in (other.rows for other in accounts.values() if len(other.rows) == 1):
        lacking = [
            c for c in (*WORKLOAD_OF_ANY_FILE, "tag:trainer_summary") if c in other and c not in parsed.rows
        ]
        parsed.rows = parsed.rows.with_columns(pl.lit(other[column][0]).alias(column) for column in lacking)
    if len(source.files) > 1 or source.name != _name(source.files[0]):
        parsed.format = f"a run's folder, whose {name} is {parsed.format}"
    if source.configs and not parsed.is_table and "source" not in parsed.rows:
        _add_configs(parsed, source.configs)
    return parsed


def _within(file: File, error: InputError) -> InputError:
    error.args = (f"of its {file.path.name}, {error}",)
    return error


def _add_configs(parsed: ParsedFile, files: list[File]) -> None:
    """The adapter's comes first: it names the model as the user did."""
    configs: dict[str, Record] = {}
    for document in filter(None, map(_config, files)):
        record = model_configs.describe(document)
        configs.setdefault(record.where, record)
    for _, record in sorted(configs.items()):
        said = frame_of([record]).drop(WHERE, IDENTITY)
        lacking = [column for column in said.columns if column not in parsed.rows]
        parsed.rows = parsed.rows.with_columns(pl.lit(said[c][0], said[c].dtype).alias(c) for c in lacking)
    parsed.notes.append(f"The workload is from {' and '.join(sorted(configs))}.")
