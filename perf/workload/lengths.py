"""The lengths of a job's examples: a data set's name, a list, or every one at the full length."""

import re
from itertools import cycle, islice
from typing import NamedTuple

from perf import catalog
from perf.errors import InputError, unknown_name

FULL_LENGTH = "full"
MAX_LISTED = 1000


def spelt(text: str) -> str:
    name = text.strip().lower()
    if name in (FULL_LENGTH, *catalog.lengths()):
        return name
    if not re.fullmatch(r"[\d\s,]*", name, re.ASCII):
        raise unknown_name(
            "lengths", text, (FULL_LENGTH, *catalog.lengths()), "Or list them, as in 40,310,95."
        )
    words = name.replace(",", " ").split()
    # A leading zero is what a thousands separator leaves, as in 1,024.
    if not 0 < len(words) <= MAX_LISTED or any(word[0] == "0" or len(word) > 9 for word in words):
        raise InputError(
            f"--lengths takes up to {MAX_LISTED:,} numbers above 0, as in 40,1024,95, not {text!r}."
        )
    return ",".join(words)


def label(lengths: str) -> str:
    listed = lengths.split(",")
    if lengths in catalog.lengths():
        return f"{lengths}'s lengths"
    return f"lengths {' / '.join(listed[:8])}{' / …' if listed[8:] else ''}"


class Examples(NamedTuple):
    """One iteration's. Each micro-batch is padded to its longest."""

    micro_batches: list[list[int]]
    longest: int  # that a whole training would meet

    @property
    def tokens(self) -> int:
        return sum(map(sum, self.micro_batches))

    @property
    def positions(self) -> int:
        return sum(len(each) * max(each) for each in self.micro_batches)

    @property
    def padding(self) -> float:
        return 1 - self.tokens / self.positions

    def mean(self, most: int | None = None) -> float:
        """Of the lengths, if each counts up to `most`."""
        lengths = [min(length, most or length) for each in self.micro_batches for length in each]
        return sum(lengths) / len(lengths)


def examples(lengths: str, seq_len: int, batch: int, grad_accum: int) -> Examples:
    """A list is taken in its order, round and round. A data set gives its typical micro-batch."""
    if known := catalog.lengths().get(lengths):
        # The medians of the order statistics of `batch` random examples, by Benard's approximation.
        shares = ((rank + 0.7) / (batch + 0.4) for rank in range(batch))
        listed, longest = [_quantile(known.percentiles, share) for share in shares], known.longest
    else:
        listed = [seq_len] if lengths == FULL_LENGTH else list(map(int, lengths.split(",")))
        longest = max(listed)
    coming = cycle(min(length, seq_len) for length in listed)
    return Examples([list(islice(coming, batch)) for _ in range(grad_accum)], min(longest, seq_len))


def _quantile(percentiles: list[int], share: float) -> int:
    """They run from 5 to 95 in steps of 5."""
    place = min(max(20 * share - 1, 0), len(percentiles) - 1)
    below = min(int(place), len(percentiles) - 2)
    return round(percentiles[below] + (place - below) * (percentiles[below + 1] - percentiles[below]))
