from datetime import UTC, datetime

import pytest

from sa_outbox.cli.spellings import duration, moment


@pytest.mark.parametrize(
    "typed",
    [
        "5400",
        "90m",
        "90 MIN",
        "1.5h",
        "1,5 hours",
        "1h30m",
        "1 hour and 30 mins",
        "01:30:00",
        "PT1H30M",
    ],
)
def test_durations(typed):
    assert duration(typed) == 5400


@pytest.mark.parametrize(
    "typed",
    [
        "2030-01-31 14:00",
        "2030/01/31 14:00:00",
        "31.01.2030 14:00",
        "1/31/2030 2:00 pm",
        "Jan 31st, 2030 2pm",
        "31 january 2030 14:00",
    ],
)
def test_times_are_local_unless_they_name_a_zone(typed):
    assert moment(typed) == datetime(2030, 1, 31, 14).astimezone()
    assert moment(f"{typed} UTC") == datetime(2030, 1, 31, 14, tzinfo=UTC)


def test_relative_times():
    assert moment("2 Hours ago") == moment("in 2h") == 7200
    assert moment("yesterday") < moment("today") < moment("today 00:01")


@pytest.mark.parametrize(
    ("typed", "reason"),
    [
        ("01/02/2030", "2030-01-02 or 2030-02-01"),
        ("1M", "minutes or months"),
        ("1,500s", "thousands"),
        ("1:30", "duration or a time"),
        ("7", "no unit"),
        ("2030-02-30", "not a time"),
        ("5 parsecs", "not a duration"),
    ],
)
def test_what_is_unclear_is_refused(typed, reason):
    with pytest.raises(ValueError, match=reason):
        moment(typed)
