"""From uploaded files to rows: a card for each run's files, which asks what they leave open."""

from collections.abc import Hashable, Sequence
from contextlib import suppress

import polars as pl
import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from perf.errors import InputError
from perf.formats import escape_markdown
from perf.importers import completion, sources, staging
from perf.importers.completion import Lacking
from perf.importers.parsed import NoFigure, Options, ParsedFile, Question, Unanswered
from perf.ui.kit.text import caution, code, listed, sentence_case, small_print, title_of
from perf.ui.views.import_fields import METHOD, OF_ADAPTERS, OF_ANY_RUN, TITLES, field
from perf.workload.implementations import FULL_TRAINING

PARAMETERS: tuple[str, ...] = ()
# A browser uploads only these of a folder, and so leaves the weights where they are.
FOLDER_SUFFIXES = ("json", "jsonl", "log", "out", "txt", "csv")
MAX_PREVIEWED = 100
PREVIEW_TITLES = {
    "outcome": "Is",
    "model": "Model",
    "gpu": "GPU",
    "num_gpus": "GPUs",
    "precision": "Precision",
    "implementation": "Method",
    "quantization": "Base",
    "rank": "Rank",
    "seq_len": "Tokens",
    "status": "Status",
    "time_ms": "Step (ms)",
    "tokens_per_s_per_gpu": "Tokens/s per GPU",
    "samples_per_s": "Samples/s",
    "reported_tflops_per_gpu": "TFLOP/s per GPU",
    "peak_mib": "Peak (MiB)",
}
READINGS = "_readings"


class Uploads:
    """Draws the cards. `prepared` is complete only if `is_ready`."""

    def __init__(self, uploads: Sequence[UploadedFile], flags: Options, key: str) -> None:
        self.prepared: list[staging.Prepared] = []
        self.is_ready, self._flags, self._key = True, flags, key
        self._earlier = st.session_state.get(READINGS, {})
        self._readings: dict[Hashable, ParsedFile | InputError] = {}
        self._upload_ids = tuple(upload.file_id for upload in uploads)
        self._shared: dict[str, dict[str, str]] = {}

        found = sources.gather(sources.uploaded(upload.name, upload) for upload in uploads)
        cards, self._heading = st.container(), st.empty()
        self._shared_row = st.container(horizontal=True, key="import_fields")
        for place, source in enumerate(found):
            with cards.container(border=True):
                self._card(source, place)
        if not found:
            cards.warning("This folder holds no log or results.")
        self.is_ready &= bool(self.prepared)
        st.session_state[READINGS] = self._readings

    def _card(self, source: sources.Source, place: int) -> None:
        st.markdown(f"**{code(source.name)}**")
        said, row = st.container(), st.container(horizontal=True)
        # A question's key has the file's name, so that its answer stays with it when others are added.
        key, options, asked = f"{self._key}_{place}_{source.name}", self._flags, set[str]()
        while True:  # an answer may raise the next question
            before, problem, prepared = options, None, None
            try:
                parsed = self._read(source, place, options)
                if METHOD not in asked and completion.gaps(parsed, [METHOD], options.settings):
                    asked.add(METHOD)
                    with row.container(width=260):
                        options |= Options(field(METHOD, key, "Full training"))
                if options == before:
                    given = self._fill_gaps(parsed, options)
                    prepared = staging.prepare(source.name, parsed, given | dict(options.settings))
            except InputError as error:
                problem = error
            if source.optional and isinstance(problem, NoFigure):
                with said:
                    small_print(f"It is left out: {problem.cause}.")
                return
            questions = prepared.questions if prepared else getattr(problem, "questions", ())
            for question in (question for question in questions if question.text not in asked):
                asked.add(question.text)
                with row.container(width=520):
                    options |= _answer(question, key)
            if options == before:
                break
        with said:
            self._conclude(prepared, problem)

    def _conclude(self, prepared: staging.Prepared | None, problem: InputError | None) -> None:
        if prepared:
            self.prepared.append(prepared)
            small_print(*prepared.notes)
            for doubt in prepared.doubts:
                caution(doubt)
            return
        self.is_ready = False
        if isinstance(problem, Lacking):
            titles = listed(TITLES[column] for column in problem.columns)
            caution(f"{sentence_case(problem.cause)}. Fill in {titles} below.")
        else:
            has_field = isinstance(problem, Unanswered) and problem.questions
            caution(f"{sentence_case(problem.cause if has_field else str(problem)).rstrip('.')}.")  # type: ignore[union-attr]

    def _read(self, source: sources.Source, place: int, options: Options) -> ParsedFile:
        """A large log takes seconds, so it is read again only when its reading could differ."""
        key = (self._upload_ids, place, options.flags())
        if key not in self._readings:
            try:
                self._readings[key] = self._earlier.get(key) or sources.read(source, options)
            except InputError as error:
                self._readings[key] = error
        if isinstance(reading := self._readings[key], InputError):
            raise reading
        return reading

    def _fill_gaps(self, parsed: ParsedFile, options: Options) -> dict[str, str]:
        """One field serves every file that lacks its column, and no other."""
        columns = [*OF_ANY_RUN, *OF_ADAPTERS * _has_adapters(parsed, options)]
        given: dict[str, str] = {}
        for column in completion.gaps(parsed, columns, options.settings):
            if column not in self._shared:
                with self._heading:
                    small_print(
                        "What the files do not say. Only the model and the GPU are needed; the rest gives an "
                        "MFU and a closer estimate. A value goes to every file that lacks it."
                    )
                with self._shared_row.container(width=200):
                    needed = "Needed" if column in completion.NEEDED else "Unknown"
                    self._shared[column] = field(column, self._key, needed)
            given |= self._shared[column]
        return given


def _has_adapters(parsed: ParsedFile, options: Options) -> bool:
    rows = completion.with_methods(completion.with_every_column(parsed.rows))
    named = {*rows[METHOD].unique(), completion.typed_settings(options.settings).get(METHOD)}
    with suppress(pl.exceptions.ColumnNotFoundError):
        named |= set(rows[f"assumed:{METHOD}"])
    return bool(named - {None, FULL_TRAINING})


def _answer(question: Question, key: str) -> Options:
    label = escape_markdown(question.text)
    answer = st.selectbox(label, list(question.answers), index=None, key=f"{key}_{question.text}")
    return question.answers[answer] if answer else Options()


def preview(staged: staging.Staged) -> pl.DataFrame:
    """Without the columns that say nothing."""
    rows = staged.preview.head(MAX_PREVIEWED)
    rows = rows.with_columns(
        pl.Series(METHOD, list(map(title_of, rows[METHOD]))),
        pl.col("status").replace("ok", None),
        pl.col("quantization").replace("none", None),
    )
    return rows.select(
        pl.col(name).alias(title) for name, title in PREVIEW_TITLES.items() if rows[name].count()
    )
