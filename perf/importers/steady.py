"""From a run's logged steps to one result, in its steady state."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence

import polars as pl

from perf.importers import names, questions, values
from perf.importers.names import CLOCK, INTERVAL, MEMORY, TIME, Meaning
from perf.importers.parsed import Question, Record, assumed
from perf.store.schema import time_columns

# A step is warm-up until one comes this close to the median of the run's later half.
STEADY_WITHIN = 0.1
MAX_SAMPLES = 10_000
# A clock that ticks in whole seconds is read at most this often, so that its ticks make an error of 1%.
COARSE_WINDOW_S = 100
SETTINGS = ("num_gpus", "seq_len", "batch", "global_batch", "grad_accum", "rank")
UNIX_SECONDS = 1e9
MEAN = re.compile(r"(?i)avg|average|mean|running|cumulative|train_speed")


def after_warm_up(logged: Sequence[float]) -> list[float]:
    """Of times or rates. The first step always compiles and allocates."""
    if len(logged) < 2:
        return []
    typical = statistics.median_low(logged[len(logged) // 2 :])
    start = next(i for i in range(1, len(logged)) if abs(logged[i] - typical) <= STEADY_WITHIN * typical)
    return list(logged[start:])


def timing(times_ms: Sequence[float]) -> Record:
    """Empty if there is no step beyond the warm-up."""
    if not (steady := after_warm_up(times_ms)):
        return {}
    stride = math.ceil(len(steady) / MAX_SAMPLES)
    message = f"The first {len(times_ms) - len(steady)} of {len(times_ms)} logged steps are warm-up."
    if stride > 1:
        message += f" Of the others, one in {stride} is kept."
    return {TIME: None, **time_columns(steady[::stride]), "message": message}


def is_cumulative(logged: pl.Series) -> bool:
    """Whether it rises as a total does, and not by a few values' chance. It may start again at a resume."""
    rises = logged.diff().drop_nulls()
    if falls := (rises < 0).sum():
        return bool(3 * falls <= len(rises) and len(logged) * statistics.median(rises) > max(logged) / 2)
    is_long = len(logged) > 5 and (rises > 0).all()
    return bool(rises.sum() and (is_long or logged[-1] > 1.45 * logged[0] or logged[0] > UNIX_SECONDS))


class Summary:
    """`steps` has a row for each logged moment, in order, and a column of numbers for each name."""

    def __init__(self, steps: pl.DataFrame, found: Mapping[str, Meaning], stated: Record) -> None:
        self.steps, self.columns = steps, {"message": "", **assumed(phase="step"), **stated}
        self.taken: dict[str, str] = {}  # where each column is from
        self.questions: list[Question] = []
        self.found = {name: found[name] for name in found if name in steps and len(self._logged(name))}
        self._join_units()
        self.counter = self.name(names.STEP) or self.name(names.ITERATION)
        self._read_memory()
        for column in SETTINGS:
            logged = list(self._logged(name).unique()) if (name := self.name(column)) else []
            if len(logged) == 1 and logged[0] == int(logged[0]):
                self.columns[column] = int(logged[0])
        if self.counter:  # ranks and evaluation repeat a step, and a clock counts when it first shows it
            moment = steps[self.counter].forward_fill().rle_id().alias("_moment")
            moments = self.steps.group_by(moment, maintain_order=True)
            self.steps = moments.agg(pl.all().first(ignore_nulls=True))
        self.found = {name: self._settled(name, known) for name, known in self.found.items()}
        for name in [name for name in self.found if self._is_running_mean(name)]:
            text = f"{name!r} is not read: it looks like a mean since the start. Is it each step's own?"
            self.questions.append(questions.figure(text, [name]))
            del self.found[name]
        self._read_time()
        for column in (column for column in names.ANY_FIGURE if column != TIME):
            if (name := self.name(column)) and (rates := after_warm_up(self._series(name))):
                source = name + names.conversion([self.found[name].unit])
                self.take(source, {column: statistics.median(rates)})
        self.tokens_a_step, self.tokens_scope = self._read_tokens()

    def name(self, column: str) -> str | None:
        return next(iter(names.best(self.found, column)), None)

    def take(self, source: str, columns: Record) -> None:
        """The preview names the source of the first."""
        self.columns |= columns
        self.taken |= dict.fromkeys(list(columns)[:1], source)

    def _join_units(self) -> None:
        """A log may print 900ms on one line, and 1.2s on the next."""
        firsts: dict[tuple[str, str], tuple[str, float]] = {}
        for name, known in list(self.found.items()):
            if own := names.FACTORS.get(known.unit or ""):
                first, factor = firsts.setdefault((name.partition(" [")[0], known.column), (name, own))
                if first != name:
                    self.steps = self.steps.with_columns(pl.coalesce(first, pl.col(name) * own / factor))
                    del self.found[name]

    def _surest_first(self, *columns: str) -> list[tuple[str, Meaning]]:
        fitting = [(name, known) for name, known in self.found.items() if known.column in columns]
        return sorted(fitting, key=lambda pair: pair[1].doubt)

    def _logged(self, name: str) -> pl.Series:
        series = self.steps[name]
        return series.filter(series.is_finite() & (series > 0))

    def _series(self, name: str) -> list[float]:
        """In its column's unit."""
        return list(values.convert(self._logged(name), self.found[name].unit))

    def _is_running_mean(self, name: str) -> bool:
        """Whether it may be a mean since the start, which would give its later half another time."""
        known = self.found[name]
        if known.column not in names.ANY_FIGURE or known.doubt < 0 or len(self._logged(name)) < 2:
            return False
        times = [value if known.column == TIME else 1 / value for value in self._series(name)]
        only_falls = len(set(times)) >= 10 and times == sorted(times, reverse=True)
        if not (only_falls or MEAN.search(name)):
            return False
        half = len(times) // 2
        later_half = (len(times) * times[-1] - half * times[half - 1]) / (len(times) - half)
        return not math.isclose(
            later_half, statistics.median(after_warm_up(times)), rel_tol=STEADY_WITHIN / 2
        )

    def _settled(self, name: str, known: Meaning) -> Meaning:
        """A name such as "time" may be a clock, a step's time, or the time since the line before."""
        logged = self._logged(name)
        if known.column == names.SOME_TIME and self.counter:
            if is_cumulative(logged):
                known = Meaning(CLOCK, known.unit, names.BY_CLOCK)
            elif known.unit == "ms" or self.steps.drop_nulls(name)[self.counter].diff().median() == 1:
                known = Meaning(TIME, known.unit, 4)
        if known.column == CLOCK and known.doubt >= 0 and len(logged) and logged[0] > UNIX_SECONDS:
            return known._replace(unit="ms" if logged[0] > 1000 * UNIX_SECONDS else "s")
        return known

    def _read_time(self) -> None:
        """From the most direct source."""
        unclear, by_counter = [], (INTERVAL, CLOCK, names.SOME_TIME) if self.counter else ()
        for name, known in self._surest_first(TIME, *by_counter):
            if known.column == names.SOME_TIME or not known.unit:
                unclear.append(questions.unit(name, known.column))
            elif timed := timing(self._times_ms(name, known)):
                how = names.conversion([known.unit]) if known.column == TIME else ", between logged steps"
                self.take(name + how, timed)
                return
        self.questions[:0] = unclear

    def _times_ms(self, name: str, known: Meaning) -> list[float]:
        if known.column == TIME:
            # LitGPT counts both iterations and steps, and times the iteration.
            counts = [self._logged(n)[-1] for kind in (names.ITERATION, names.STEP) if (n := self.name(kind))]
            parts = round(counts[0] / counts[1]) if len(counts) == 2 and "iter" in name.lower() else 1
            return [time_ms * max(1, parts) for time_ms in self._series(name)]
        ms, step = pl.col("time") * names.IN_MS[str(known.unit)], pl.col("step")
        pairs = self.steps.select(time=self.steps[name], step=self.steps[str(self.counter)]).drop_nulls()
        if known.column == CLOCK:
            span, gaps, ms = pairs["time"].diff().clip(0).sum(), len(pairs) - 1, ms.diff()
            if span and known.unit == "s" and (pairs["time"].tail(20) % 1 == 0).all():
                pairs = pairs.gather_every(max(1, min(math.ceil(COARSE_WINDOW_S * gaps / span), gaps // 3)))
        # Across a resume the clock or the steps fall. What came before the first entry is the warm-up.
        times = pairs.select((ms / step.diff()).round_sig_figs(9).filter(ms > 0, step.diff() > 0))
        return [math.inf, *times.to_series()]

    def _read_tokens(self) -> tuple[float, str]:
        """How many a step has, and which rate that gives. A running total is of all GPUs."""
        if not ((count := self.name(names.TOKEN_COUNT)) and self.counter):
            return 0, names.JOB_TOKENS
        if not is_cumulative(logged := self._logged(count)):
            return statistics.fmean(logged), names.UNSCOPED_TOKENS
        rises, steps = self.steps.select(count, self.counter).drop_nulls().select(pl.all().diff())
        onward = (rises > 0) & (steps > 0)
        return float(rises.filter(onward).sum()) / float(steps.filter(onward).sum() or 1), names.JOB_TOKENS

    def derive_token_rate(self) -> None:
        """A rate that a tool prints beside its clock and its total is an average since the start."""
        stated = self._surest_first(*names.TOKEN_RATES)
        is_average = (
            self.name(CLOCK) not in (None, names.TIMESTAMPS) and self.tokens_scope == names.JOB_TOKENS
        )
        is_direct = any(
            known.doubt < 0 or known.column == names.TOKENS or not is_average for _, known in stated
        )
        if self.tokens_a_step and self.columns.get(TIME) and not is_direct:
            for _, known in stated:
                self.columns.pop(known.column, None)
                self.taken.pop(known.column, None)
            rate = round(1000 * self.tokens_a_step / self.columns[TIME], 6)
            self.take("its count of tokens and the step's time", {self.tokens_scope: rate})

    def _read_memory(self) -> None:
        logged = self._surest_first(MEMORY)
        for name, known in logged:
            if known.unit:
                peak = values.convert(self._logged(name), known.unit).max()
                self.take(f"the largest {name}{names.conversion([known.unit])}", {MEMORY: peak})
                return
        self.questions += [questions.unit(name, MEMORY) for name, _ in logged[:1]]
