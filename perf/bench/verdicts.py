"""Which implementations go on to be timed: those at most twice as far from the reference as stock PEFT."""

from collections import Counter

from perf.bench import check
from perf.bench.progress import Progress
from perf.bench.subject import Subject
from perf.bench.trial import Trial
from perf.spec.implementations import IMPLEMENTATIONS

# A deep model amplifies rounding differently on every batch: on SmolVLM the ratio of two correct
# implementations' errors ranges from 0.1 to above 2. So a complaint is settled by the best of five batches.
MAJORITY = 3


def judge(subject: Subject, trials: list[Trial], progress: Progress) -> None:
    progress.stage("Computing the reference", 1)
    passed: Counter[str] = Counter()
    failed: Counter[str] = Counter()
    undecided, batch = trials, 0
    while undecided:
        _compare(subject, undecided, progress, first=batch == 0)
        batch += 1
        for trial in undecided:
            (failed if trial.complaint else passed)[trial.implementation] += 1
            if failed[trial.implementation] == MAJORITY and trial.status == "ok":
                trial.status, trial.message = "mismatch", trial.complaint
        undecided = [
            trial
            for trial in undecided
            if trial.status == "ok"
            and failed[trial.implementation]
            and passed[trial.implementation] < MAJORITY
        ]
        if undecided:
            subject.draw_batch(seed=batch)


def _compare(subject: Subject, trials: list[Trial], progress: Progress, first: bool) -> None:
    """Sets each trial's errors and complaint on the current batch. Without a reference they stand."""
    groups = {
        "peft": [trial for trial in trials if IMPLEMENTATIONS[trial.implementation].is_dora],
        "lora": [trial for trial in trials if not IMPLEMENTATIONS[trial.implementation].is_dora],
    }
    for stock, group in groups.items():
        if not group:
            continue
        reference = Trial("reference")
        with reference.recording_failure():
            exact = check.observe_reference(subject, dora=stock == "peft")
        subject.clear_gradients()
        if reference.status != "ok":
            _leave_unchecked(group, reference)
            continue

        # Stock PEFT's own error is the yardstick, whether or not it is to be timed.
        yardstick = next((trial for trial in group if trial.implementation == stock), Trial(stock))
        for trial in [yardstick, *(trial for trial in group if trial is not yardstick)]:
            progress.stage(f"Checking {trial.implementation}", int(first and trial in group))
            with trial.recording_failure():
                trial.compare(subject, exact)
            trial.complaint = check.complaint(trial.errors, yardstick.errors, subject.workload.precision)


def _leave_unchecked(trials: list[Trial], reference: Trial) -> None:
    for trial in trials:
        if trial.status == "ok":
            # The reference needs the most memory, so the others may still fit.
            trial.status = "ok" if reference.status == "oom" else "error"
            trial.message = f"Not checked, because the reference failed: {reference.message}"
