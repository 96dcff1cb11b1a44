"""Durations and times as people type them. What could mean two things is refused."""

import re
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import product

_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86_400: "d day days",
        7 * 86_400: "w wk wks week weeks",
        30 * 86_400: "mo month months",
        365 * 86_400: "y yr yrs year years",
    }.items()
    for name in names.split()
}
_NUMBER = r"(?:\d{1,12}(?:[.,]\d{1,9})?|\.\d{1,9})"
_PART = rf"({_NUMBER})\s*([a-z]+)"
_DATES = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M%p", " %I:%M:%S%p", " %I%p")
_LONGEST = 100


def duration(typed: str) -> float:
    """Seconds, from `90`, `5m`, `1.5 hours`, `1h 30m`, `01:30:00` or `PT5M`."""
    text = _tidied(typed).lower()
    if re.fullmatch(r"\s*\d+\s*M\s*|P(\d+Y)?\d+M.*", typed):
        raise ValueError(f"{typed!r} could be minutes or months: write 'min' or 'mo'")
    if re.search(r"\d,\d{3}(?!\d)", text):
        raise ValueError(f"the comma in {typed!r} could mark thousands or decimals: leave it out")
    if re.fullmatch(r"\d+:\d\d", text):
        raise ValueError(f"{typed!r} could be hours or minutes, or a time of day: write '1h30m'")
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    elif re.fullmatch(_NUMBER, text):
        text += "s"
    elif iso := re.fullmatch(r"p(\w*?)(?:t([\w.]+))?", text):
        text = "".join(iso.groups(""))
    text = re.sub(r"^an? ", "1 ", text)
    parts = re.findall(_PART, text)
    if not re.fullmatch(rf"({_PART}(,? and |,? +)?)+", text) or any(
        unit not in _SECONDS for _, unit in parts
    ):
        raise ValueError(f"{typed!r} is not a duration such as 30s, 5m, 1h30m or 7d")
    return float(sum(float(number.replace(",", ".")) * _SECONDS[unit] for number, unit in parts))


def moment(typed: str) -> datetime | float:
    """A time, local unless it names a zone, or a duration in seconds from now."""
    text = _tidied(typed)
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{typed!r} has no unit: write '{text}m' or '{text}d', or a date")
    if re.fullmatch(r"\d+:\d\d(:\d\d)?", text):
        raise ValueError(f"{typed!r} could be a duration or a time: write '2h' or 'today {text}'")
    span = re.sub(r"^in | ago$", "", text, flags=re.I)
    with suppress(ValueError):
        return 0.0 if text.lower() == "now" else duration(span)
    found = _readings(text)
    if len(found) > 1:
        first, second = (f"{reading:%Y-%m-%d}" for reading in sorted(found))
        raise ValueError(f"{typed!r} could be {first} or {second}: write one of those")
    if found:
        return found.pop()
    if re.fullmatch(rf"{_NUMBER}\s*[a-z]+", span, re.I):
        duration(span)  # which says what is wrong with it
    raise ValueError(f"{text!r} is not a time such as 2h, yesterday or '2030-01-31 14:00'")


def _tidied(typed: str) -> str:
    if len(typed) > _LONGEST:
        raise ValueError(f"a duration or a time has up to {_LONGEST} characters")
    return " ".join(typed.split())


def _readings(text: str) -> set[datetime]:
    text = re.sub(r" ?(UTC|GMT|Z)$", "+00:00", text.upper())
    for days, word in enumerate(("YESTERDAY", "TODAY", "TOMORROW"), -1):
        text = text.replace(word, f"{datetime.now() + timedelta(days):%Y-%m-%d}")
    with suppress(ValueError, OverflowError):
        return {datetime.fromisoformat(text).astimezone()}
    text = re.sub(r"(?<=\d)(ST|ND|RD|TH)\b|,| (?=[AP]M|[+-]\d\d)", "", re.sub("[/.]", "-", text))
    found = set()
    for layout in map("".join, product(_DATES, _CLOCKS, ("", "%z"))):
        with suppress(ValueError, OverflowError):
            found.add(datetime.strptime(text, layout).astimezone())
    return found
