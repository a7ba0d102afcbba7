import pytest

from perf.errors import InputError
from perf.workload import numbers


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1B", 1e9),
        ("1e9", 1e9),
        ("1.5 m", 1.5e6),
        ("2,50", 2.5),
        ("$2.50", 2.5),
        ("1,000,000", 1e6),
        ("40%", 0.4),
    ],
)
def test_a_number_as_people_type_it(text, value):
    assert numbers.real(text) == value


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (numbers.real, "2,500", "2500 or 2.500"),
        (numbers.real, "1.000,5", "not a number"),
        (numbers.whole, "4k", "not a whole number"),
        (numbers.whole, "2,5", "not a whole number"),
        (numbers.whole, "8 16", "more than one number"),
        (numbers.whole, "8, 128", "more than one number"),
        (numbers.real, "0 0.05", "more than one number"),
    ],
)
def test_what_could_be_two_numbers_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)
