"""From a run's logged steps to one result, in its steady state."""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from perf.importers import names, values
from perf.importers.names import CLOCK, INTERVAL, MEMORY, SOME_TIME, STEP, STEPS_A_SECOND, TIME, Meaning
from perf.importers.parsed import Question

# A step is warm-up until one comes this close to the median of the run's later half.
STEADY_WITHIN = 0.1
MAX_SAMPLES = 10_000
# Columns that a reader may add to the logged ones: seconds on a wall clock, and a progress bar's rate.
TIMESTAMPS, BAR = "its timestamps", "its progress bar"
# A clock that ticks in whole seconds is read at most this often, so that its ticks make an error of 1%.
COARSE_WINDOW_S = 100
SETTINGS = ("num_gpus", "seq_len", "batch", "global_batch", "grad_accum", "rank")
TOKEN_RATES = (names.TOKENS, names.JOB_TOKENS, names.UNSCOPED_TOKENS)


def first_steady(logged: Sequence[float]) -> int:
    """The index at which warm-up ends, for times or rates. The first step always compiles and allocates."""
    if len(logged) < 2:
        return len(logged)
    typical = statistics.median_low(logged[len(logged) // 2 :])
    return next(i for i in range(1, len(logged)) if abs(logged[i] - typical) <= STEADY_WITHIN * typical)


def timing(samples_ms: Sequence[float]) -> dict[str, Any]:
    return {
        "samples_ms": list(samples_ms),
        "time_ms": statistics.median(samples_ms),
        "std_ms": statistics.stdev(samples_ms) if len(samples_ms) > 1 else None,
        "n": len(samples_ms),
    }


class Summary:
    """`steps` has a row for each logged moment, in order, and a column of numbers for each name."""

    def __init__(self, steps: pl.DataFrame, found: Mapping[str, Meaning]) -> None:
        self.found = {name: known for name, known in found.items() if name in steps and steps[name].count()}
        self.counter = self._name(STEP) or self._name(names.ITERATION)
        self.steps = self._one_row_a_step(steps)
        self.columns: dict[str, Any] = {}
        self.taken: list[str] = []
        self.questions: list[Question] = []
        self.unscoped_name = self._name(names.UNSCOPED_TOKENS) or ""
        self.tokens_a_step: float | None = None
        self.tokens_an_epoch: float | None = None

        self._settle_unclear_times()
        self._read_time()
        self._read_rates()
        self._read_memory()
        for column in SETTINGS:
            stated = list(self._logged(name).unique()) if (name := self._name(column)) else []
            if len(stated) == 1 and stated[0] == int(stated[0]):
                self.columns[column] = int(stated[0])

    def only_warm_up(self) -> bool:
        return any(known.column in names.ANY_FIGURE for known in self.found.values()) and not self.questions

    def _name(self, column: str) -> str | None:
        return next(iter(names.best(self.found, column)), None)

    def _one_row_a_step(self, steps: pl.DataFrame) -> pl.DataFrame:
        """Ranks, evaluation and a closing line repeat a step. A clock counts when it first shows the step."""
        if not self.counter:
            return steps
        counter = pl.col(self.counter)
        rises = steps[self.counter].drop_nulls().unique(maintain_order=True).is_sorted()
        # A counter that starts again with each epoch names several steps alike.
        epochs = pl.col(self._name(names.EPOCH) or self.counter).floor().forward_fill()
        moments = [counter.alias("_moment"), (pl.lit(0) if rises and not self._name(names.EPOCH) else epochs)]
        kinds = {name: known.column for name, known in self.found.items()}
        merged = [
            pl.col(name).max()
            if kinds.get(name) == MEMORY
            else pl.col(name).mean()
            if kinds.get(name) == TIME
            else pl.col(name).first(ignore_nulls=True)
            for name in steps.columns
        ]
        counted = steps.with_columns(counter.forward_fill()).drop_nulls(self.counter)
        grouped = counted.group_by(moments[0], moments[1].alias("_epoch"), maintain_order=True).agg(merged)
        before = steps.head(len(steps) - len(counted))  # settings are printed before the first step
        kept = [name for name in steps.columns if kinds.get(name) in SETTINGS]
        return pl.concat([before.select(kept), grouped.drop("_moment", "_epoch")], how="diagonal")

    def _logged(self, name: str) -> pl.Series:
        series = self.steps[name]
        return series.filter(series.is_finite() & (series > 0))

    def _converted(self, name: str, unit: str | None) -> pl.Series:
        return self._logged(name).to_frame().select(values.convert(pl.first(), unit)).to_series()

    def _steady(self, logged: pl.Series, describe: bool = False) -> list[float]:
        points = logged.to_list()
        # A lone entry that is logged late is past the warm-up.
        is_late = len(points) == 1 and self.counter and (self.steps[self.counter].max() or 0) > 2  # type: ignore[operator]
        start = 0 if is_late else first_steady(points)
        stride = max(1, math.ceil((len(points) - start) / MAX_SAMPLES))
        if start < len(points) and (describe or "message" not in self.columns):
            self.columns["message"] = (
                f"The first {start} of {len(points)} logged steps are left out as warm-up."
                + f" Of the others, one in {stride} is kept." * (stride > 1)
            )
        return points[start::stride]

    def _is_cumulative(self, name: str) -> bool:
        """Whether it rises as a total does, and not by a few values' chance."""
        logged = self._logged(name)
        if len(logged) < 2 or not logged.is_sorted() or logged[0] == logged[-1]:
            return False
        growth = logged[-1] / logged[0]
        return bool(
            growth > 1.45 or logged[0] > 1e9 or (len(logged) > 5 and logged.n_unique() == len(logged))
        )

    def _per(self, rising: str, over: str, clock: str) -> pl.Series:
        """The gain of one cumulative column for each unit of another, between logged moments."""
        pairs = self.steps.select(rise=rising, run=over, clock=clock).drop_nulls()
        span = pairs["clock"][-1] - pairs["clock"][0] if len(pairs) else 0
        in_seconds = clock == TIMESTAMPS or self.found[clock].unit in ("s", None)
        if span > 0 and in_seconds and (pairs["clock"].tail(20) % 1 == 0).all():
            gaps = len(pairs) - 1
            pairs = pairs.gather_every(max(1, min(math.ceil(COARSE_WINDOW_S * gaps / span), gaps // 3)))
        gains = pairs.select(pl.col("rise", "run").diff()).filter(pl.col("rise") > 0, pl.col("run") > 0)
        ratios = (gains["rise"] / gains["run"]).round_sig_figs(9)
        # What came before the first moment is the warm-up, which `first_steady` expects to find.
        return pl.concat([pl.Series([math.inf]), ratios]) if len(ratios) > 1 else pl.concat([ratios, ratios])

    def _settle_unclear_times(self) -> None:
        """A name such as "time" may be a clock, a step's time, or the time since the line before."""
        for name in [name for name, known in self.found.items() if known.column == SOME_TIME]:
            known = self.found.pop(name)
            spacing = self.steps.drop_nulls(name)[self.counter].diff().median() if self.counter else None
            if self._is_cumulative(name):
                is_unix_time = self._logged(name)[0] > 1e9
                self.found[name] = Meaning(CLOCK, known.unit or ("s" if is_unix_time else None), 5)
            elif self.counter and (spacing == 1 or known.unit == "ms"):
                self.found[name] = Meaning(TIME, known.unit, 4)
            elif self.counter and len(self._logged(name)) > 1:
                unit = known.unit if known.unit == "ms" else "s"
                kinds = {
                    f"one step's, in {unit}": f"time_{unit}",
                    "since the line before": f"interval_{unit}",
                }
                self.questions.append(names.question(f"Which time is {name!r}?", name, kinds))

    def _clock(self) -> tuple[str, float] | None:
        """Its name, and the milliseconds in its unit."""
        for name in sorted(self.found, key=lambda name: self.found[name].doubt):
            known, logged = self.found[name], self._logged(name)
            if known.column == CLOCK and len(logged) > 1:
                unix_unit = "ms" if logged[0] > 1e12 else "s" if logged[0] > 1e9 else None
                if unit := (unix_unit if known.doubt >= 0 else None) or known.unit:
                    return name, names.IN_MS[unit]
        return (
            (TIMESTAMPS, 1000.0) if TIMESTAMPS in self.steps and self.steps[TIMESTAMPS].count() > 1 else None
        )

    def _read_time(self) -> None:
        for source, times_ms in self._times():
            if steady := self._steady(times_ms, describe=True):
                self.columns |= timing(steady)
                self.taken.append(f"time_ms from {source}")
                self.questions.clear()
                return

    def _times(self) -> Iterator[tuple[str, pl.Series]]:
        """Each way to a step's time, the most direct first."""
        stated = sorted((name for name in self.found if self.found[name].column == TIME), key=self._doubt)
        for name in (name for name in stated if self.found[name].unit not in (None, STEPS_A_SECOND)):
            unit, parts = self.found[name].unit, self._micro_batches(name)
            times = f", times {parts} iterations a step" * (parts > 1)
            yield f"{name}{names.conversion([unit])}{times}", self._converted(name, unit) * parts
        if (interval := self._name(INTERVAL)) and self.counter:
            rows = self.steps.drop_nulls(interval)
            gaps = rows[self.counter].diff().fill_null(strategy="backward")
            yield (
                f"{interval}, over the steps between lines",
                rows[interval] * names.IN_MS[self.found[interval].unit or "s"] / gaps,
            )
        clock = self._clock() if self.counter else None
        rates = [name for name in stated if self.found[name].unit == STEPS_A_SECOND]
        if clock and self.counter and not (rates and (clock[0] == TIMESTAMPS or self._doubt(rates[0]) < 0)):
            yield (
                f"the rise of {clock[0]} between steps",
                self._per(clock[0], self.counter, clock[0]) * clock[1],
            )
        for name in rates:
            yield f"{name} (1000 ÷ steps/s)", self._converted(name, STEPS_A_SECOND)
        if BAR in self.steps:
            yield BAR, self._logged(BAR)
        self.questions += [names.unit_question(name, TIME) for name in stated if not self.found[name].unit]
        for name in (name for name, known in self.found.items() if known.column == CLOCK and not known.unit):
            units = {"seconds": "clock_s", "milliseconds": "clock_ms"}
            self.questions.append(
                names.question(f"{name!r} is a running clock. What is its unit?", name, units)
            )

    def _doubt(self, name: str) -> int:
        return self.found[name].doubt

    def _micro_batches(self, name: str) -> int:
        """LitGPT counts both iterations and steps, and times the iteration."""
        iterations, steps = self._name(names.ITERATION), self._name(STEP)
        if not (iterations and steps and "iter" in name.lower()):
            return 1
        spans = self.steps.select(pl.col(iterations, steps).max() - pl.col(iterations, steps).min()).row(0)
        return max(1, round(spans[0] / spans[1])) if all(spans) else 1

    def _read_rates(self) -> None:
        count, clock = self._name(names.TOKEN_COUNT), self._clock()
        is_total = bool(count and self._is_cumulative(count))
        stated: Collection[str] = [column for column in names.ANY_FIGURE if column != TIME]
        mapped = any(known.column in TOKEN_RATES and known.doubt < 0 for known in self.found.values())
        if (
            count
            and is_total
            and clock
            and clock[0] != TIMESTAMPS
            and not (mapped or self._name(names.TOKENS))
        ):
            # The rate that such tools print beside these two is an average since the start.
            rates = self._per(count, clock[0], clock[0]) * 1000 / clock[1]
            if self._take(names.JOB_TOKENS, f"the rise of {count} over that of {clock[0]}", rates):
                stated = [column for column in stated if column not in TOKEN_RATES]
        for column in stated:
            if name := self._name(column):
                unit = self.found[name].unit
                self._take(column, f"{name}{names.conversion([unit])}", self._converted(name, unit))

        if count and is_total and (epoch := self._name(names.EPOCH)):
            for tokens, epochs in self.steps.select(count, epoch).drop_nulls().tail(1).rows():
                self.tokens_an_epoch = tokens / epochs if epochs >= 0.5 else None  # epochs are rounded
        if count and self.counter:
            rows = self.steps.drop_nulls(count)
            a_step = (rows[count].diff() / rows[self.counter].diff()) if is_total else rows[count]
            self.tokens_a_step = a_step.filter(a_step.is_finite() & (a_step > 0)).mean()  # type: ignore[assignment]
            if self.tokens_a_step and TIME in self.columns and not self.columns.keys() & set(TOKEN_RATES):
                column = names.JOB_TOKENS if is_total else names.UNSCOPED_TOKENS
                self.columns[column] = round(1000 * self.tokens_a_step / self.columns[TIME], 6)
                self.taken.append(f"tokens_per_s from {count} and the step's time")

    def _take(self, column: str, source: str, logged: pl.Series) -> bool:
        if steady := self._steady(logged):
            self.columns[column] = statistics.median(steady)
            self.taken.append(f"{column.replace('unscoped_', '')} from {source}")
        return bool(steady)

    def _read_memory(self) -> None:
        logged = sorted((name for name in self.found if self.found[name].column == MEMORY), key=self._doubt)
        if name := next((name for name in logged if self.found[name].unit), None):
            unit = self.found[name].unit
            self.columns[MEMORY] = self._converted(name, unit).max()
            self.taken.append(f"peak_mib from the largest {name}{names.conversion([unit])}")
        elif logged:
            self.questions.append(names.unit_question(logged[0], MEMORY))
