"""Numbers as people type them into a field or a flag. What could mean two numbers is refused."""

import re

from perf.errors import InputError

MULTIPLES = {"%": 0.01, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
GROUPED = r"[-+]?[1-9]\d{0,2}(,\d{3})+"


def whole(text: str) -> int:
    """It takes no multiple, since 4k tokens are 4,096 to most people."""
    digits = _one_word(text)
    try:
        return int(digits.replace(",", "") if re.fullmatch(GROUPED, digits) else digits)
    except ValueError:
        raise InputError(f"{text!r} is not a whole number, such as 4096.") from None


def real(text: str) -> float:
    """1B, 1e9, 1,000,000, 2,50, $2.50 or 40%."""
    digits = _one_word(text).lower().strip("$€£")
    if multiple := MULTIPLES.get(digits[-1:]):
        digits = digits[:-1]
    if re.fullmatch(GROUPED, digits) and digits.count(",") == 1:
        either = f"{digits.replace(',', '')} or {digits.replace(',', '.')}"
        raise InputError(f"{text!r} could be {either}. Write the one that you mean.")
    try:
        value = float(digits.replace(",", "" if re.fullmatch(rf"{GROUPED}(\.\d*)?", digits) else "."))
    except ValueError:
        raise InputError(f"{text!r} is not a number, such as 2.5, 1e9 or 1B.") from None
    return float(f"{value * multiple:.15g}") if multiple else value


def count(text: str) -> float:
    """Of things, where 50,000 cannot be a fraction."""
    return whole(text) if re.fullmatch(GROUPED, text.strip()) else real(text)


def _one_word(text: str) -> str:
    if re.search(r"\d[,;]?\s+[\d.]", text):
        raise InputError(f"{text!r} is more than one number.")
    return "".join(text.split())


READERS = {int: whole, float: real}
