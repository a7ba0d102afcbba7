"""From uploaded files to rows: a card for each run's files, which asks what they leave open."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from perf.errors import InputError
from perf.estimate.wording import listed
from perf.formats import escape_markdown
from perf.importers import completion, sources
from perf.importers.completion import Lacking, Prepared
from perf.importers.parsed import NoFigure, Options, ParsedFile, Unanswered
from perf.ui.imports.fields import METHOD, OF_ADAPTERS, OF_ANY_RUN, TITLES, field
from perf.ui.kit.text import caution, code, sentence_case, small_print
from perf.workload.implementations import FULL_TRAINING

# A browser uploads only these of a folder, and so leaves the weights where they are.
FOLDER_SUFFIXES = ("json", "jsonl", "log", "out", "txt", "csv")
READINGS, BATCHES = "_readings", "_batches"


class Uploads:
    """Draws the cards. `prepared` is complete only if `is_ready`."""

    def __init__(self, uploads: Sequence[UploadedFile], flags: Options, key: str) -> None:
        self.prepared: list[Prepared] = []
        self.is_ready, self._flags, self._key = True, flags, key
        ids = tuple(upload.file_id for upload in uploads)
        self._readings = st.session_state.get(READINGS, {}).get(ids, {})
        st.session_state[READINGS] = {ids: self._readings}
        self._shared: dict[str, dict[str, str]] = {}

        found = sources.gather(_files(uploads))
        cards, self._heading, self._shared_row = st.container(), st.empty(), st.container(horizontal=True)
        for source in found:
            with cards.container(border=True):
                self._card(source)
        if not found:
            cards.warning("This folder holds no log or results.")
        self.is_ready &= bool(self.prepared)

    def _card(self, source: sources.Source) -> None:
        title, said, row = st.empty(), st.container(), st.container(horizontal=True)
        title.markdown(f"**{code(source.name)}**")
        # A question's key has the file's name, so that its answer stays with it when others are added.
        key, options, asked = f"{self._key}_{source.name}", self._flags, set[str]()
        while True:  # an answer may raise the next question
            before, outcome = options, self._read(source, options)
            if isinstance(outcome, ParsedFile):
                title.markdown(f"**{code(source.name)}** {_telling_figure(outcome)}")
                if METHOD not in asked and METHOD in _gaps(outcome, options):
                    asked.add(METHOD)
                    with row.container(width=260):
                        options |= Options(field(METHOD, key, "Full training"))
            result = self._prepare(source, outcome, options) if isinstance(outcome, ParsedFile) else outcome
            for question in getattr(result, "questions", ()):
                if question.text not in asked:
                    asked.add(question.text)
                    label, labels = escape_markdown(question.text), list(question.answers)
                    # In a list that drops down, Enter would choose the first answer.
                    answer = row.pills(label, labels, format_func=escape_markdown, key=f"{key}_{label}")
                    options |= question.answers.get(answer or "", Options())
            if options == before:
                break
        with said:
            self._conclude(source, result)

    def _conclude(self, source: sources.Source, result: Prepared | InputError) -> None:
        if isinstance(result, Prepared):
            self.prepared.append(result)
            small_print(*result.notes)
            for doubt in result.doubts:
                caution(doubt)
        elif source.optional and isinstance(result, NoFigure):
            small_print(f"It is left out: {result.cause}.")
        else:
            self.is_ready, text = False, str(result)
            if isinstance(result, Lacking):
                text = f"{result.cause}. Fill in {listed(TITLES[column] for column in result.columns)} below"
            elif isinstance(result, Unanswered) and result.questions:
                text = result.cause
            caution(f"{sentence_case(text).rstrip('.')}.")

    def _read(self, source: sources.Source, options: Options) -> ParsedFile | InputError:
        """A large log takes seconds, so it is read again only when its reading could differ."""
        key = (source.name, options.flags())
        if key not in self._readings:
            try:
                self._readings[key] = sources.read(source, options)
            except InputError as error:
                self._readings[key] = error
        return self._readings[key]

    def _prepare(self, source: sources.Source, parsed: ParsedFile, options: Options) -> Prepared | InputError:
        """One field serves every file that lacks its column, and no other."""
        given: dict[str, str] = {}
        for column in (column for column in _gaps(parsed, options) if column != METHOD):
            if column not in self._shared:
                with self._heading:
                    small_print(
                        "The files do not give these. Only the model and the GPU are needed; the rest gives "
                        "an MFU and a closer estimate. A value goes to every file that lacks it."
                    )
                with self._shared_row.container(width=200):
                    needed = "Needed" if column in completion.NEEDED else "Unknown"
                    self._shared[column] = field(column, self._key, needed)
            given |= self._shared[column]
        try:
            return Prepared(source.name, parsed, given | dict(options.settings))
        except InputError as error:
            return error


def _files(uploads: Sequence[UploadedFile]) -> Iterator[sources.File]:
    """A folder's files have their paths for names, and arrive together."""
    batches = st.session_state.setdefault(BATCHES, {})
    newest = len(batches) + 1
    for one in uploads:
        in_folder = "/" in one.name
        batch = batches.setdefault(one.file_id, newest) if in_folder else 0
        yield sources.File(PurePath(one.name), in_folder, one, batch)


def _gaps(parsed: ParsedFile, options: Options) -> list[str]:
    """The columns that neither the file nor the options give, for some run that finished."""
    rows = completion.with_settings(parsed.rows, completion.typed_settings(options.settings))
    rows = rows.clear() if "source" in parsed.rows else rows.filter(status="ok")
    of_adapters = OF_ADAPTERS if (rows[METHOD] != FULL_TRAINING).any() else ()
    return [column for column in (METHOD, *OF_ANY_RUN, *of_adapters) if rows[column].null_count()]


def _telling_figure(parsed: ParsedFile) -> str:
    """Files of one name differ in it."""
    times = parsed.rows.get_column("time_ms", default=None)
    return f"{times[0]:,.0f} ms a step" if times is not None and len(times) == times.count() == 1 else ""
