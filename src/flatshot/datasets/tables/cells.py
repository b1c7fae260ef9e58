"""Everything that one cell could mean, taken by itself. A column's reading chooses among these."""

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any, TypeAlias

from flatshot.core.extras import need

Cell: TypeAlias = str | int | float
"""Text, which is empty if the value is missing, or a number that the file stores as one."""

_EMPTIED_BY_PANDAS = re.compile(r"|#?n/?a|<na>|-?nan|null|none", re.IGNORECASE)
_GAP = re.compile(rf"{_EMPTIED_BY_PANDAS.pattern}|nat|[-–—?.]|#[a-z/0]+[!?]?", re.IGNORECASE)
_PLAIN_DATE = re.compile(r"\d{4}-\d\d$|\d\d?[ -][a-z]{3,9}[ -]\d\d|[a-z]{3,9} \d\d?, \d{4}", re.IGNORECASE)
_DATE = re.compile(rf"\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}(?![.\d])|{_PLAIN_DATE.pattern}", re.IGNORECASE)
_MONTHS = {
    name: number
    for names in (
        "january february march april may june july august september october november december",
        "januar februar märz april mai juni juli august september oktober november dezember",
    )
    for number, month in enumerate(names.split(), 1)
    for name in (month, month[:3])
} | {"sept": 9, "mrz": 3}
_MONTH, _DAY = rf"(?P<month>{'|'.join(_MONTHS)})\.?", r"(?P<day>\d\d?)(st|nd|rd|th|\.)?"
_WEEKDAY, _YEAR = r"((mo|tu|we|th|fr|sa|su|di|mi|do|so)[a-z]*\.?,? )?", r"(?P<year>\d{4}|\d\d)(?![\d:])(?P<clock>.*)"
# dateutil would take May or T1 for a date, and read 2. 1. 2024 with the month first.
_MONTH_KNOWN = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_WEEKDAY}{_DAY}[ /-]?{_MONTH},?[ /-]?{_YEAR}",
        rf"{_WEEKDAY}{_MONTH}[ /-]{_DAY},?[ /-]{_YEAR}",
        rf"{_WEEKDAY}(?P<day>\d\d?)\. (?P<month>\d\d?)\. {_YEAR}",
        rf"{_MONTH}[ -](?P<year>\d{{4}})",
        r"(?P<month>0[1-9]|1[0-2])/(?P<year>(19|20)\d\d)",
    )
]
_YEAR_FIRST = re.compile(r"(\d{4})([-/.]|(?=\d{4}))(\d\d?)\2(\d\d?)(?!\d)(.*)")
YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)(?!\d)(.*)")
DAYS_BEFORE_1970, SECONDS_A_DAY = 25_569, 86_400
# pandas would read 12,5 as 125, and Babel the code 2024_01 as a number, at several times the cost.
_NUMBER_BY_MARK = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)\d*([{mark}]\d*)?([eE][+-]?\d+)?"
        rf"|[+-]?[1-9]\d{{0,2}}([{other} ']\d{{3}})+([{mark}]\d*)?"  # With thousands marks.
    )
    for mark, other in (".,", ",.")
}
_PLAIN_DECIMAL = re.compile(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))")
_AS_PLAIN = {mark: str.maketrans(mark, ".", f"{other} '") for mark, other in (".,", ",.")}
_CURRENCIES_AND_PERCENT = "$€£¥% "
_AS_TYPED = str.maketrans("−\u2019", "-'")
_CURRENCY_AFTER_SIGN = re.compile(r"(?<=^[+-]) ?[$€£¥] ?")
_DURATION = re.compile(r"-?\d{1,5} days?,? \+?\d\d?:\d\d:\d\d(\.\d+)?")
TRUTHS = {"true": 1, "false": 0, "wahr": 1, "falsch": 0, "1": 1, "0": 0}
_WHOLE = re.compile(r"(-?\d+)[.,]0")
_CODE = re.compile(r"[+-]?(?=\.?\d)\d*(\.\d*|,(?!\d{3}$)\d+)?(e[+-]?\d{1,3})?")


def as_cell(value: Any) -> Cell:
    if not isinstance(value, (str, bool)) and isinstance(value, (int, float, Decimal, Real)):
        number: Any = value
        return int(number) if math.isfinite(number) and number == int(number) else float(number)
    return unicodedata.normalize("NFC", str(value).strip())


def is_gap(cell: Cell) -> bool:
    """Whether it stands for a missing value among numbers or dates."""
    return isinstance(cell, str) and bool(_GAP.fullmatch(cell))


def filled(cells: Iterable[Cell]) -> list[Cell]:
    """The different cells that are not gaps, in order."""
    return [cell for cell in dict.fromkeys(cells) if not is_gap(cell)]


def as_name(cell: Cell) -> str:
    """One spelling for what programs write differently: 12 and 12.0, true and TRUE."""
    text = str(cell)
    if whole := _WHOLE.fullmatch(text):
        return whole[1]
    return text.lower() if text.lower() in ("true", "false") else text


def folded(text: str) -> str:
    """Without its case, and with any run of spaces as one."""
    return " ".join(text.casefold().split())


def as_retyped(name: str) -> str:
    """What is left of a name once pandas or a spreadsheet has guessed its type: 1234 of 01234, and nothing of NA."""
    name = folded(name)
    if _CODE.fullmatch(name):
        return "/".join(map(str, Decimal(name.replace(",", ".")).as_integer_ratio())).removesuffix("/1")
    return "" if _EMPTIED_BY_PANDAS.fullmatch(name) else name.removesuffix(" 00:00:00")


@lru_cache(maxsize=2**14)  # Fitting a column asks about each of its cells several times.
def number_by_mark(cell: Cell) -> dict[str, float]:
    """The cell's value under each decimal mark with which it is a number."""
    if not isinstance(cell, str):
        return dict.fromkeys(".,", cell)
    if _PLAIN_DECIMAL.fullmatch(cell):  # Most cells are, and this is faster.
        return {".": float(cell)}
    if _DURATION.fullmatch(cell):
        return dict.fromkeys(".,", need("pandas").Timedelta(cell).total_seconds() / SECONDS_A_DAY)
    text = unicodedata.normalize("NFKC", cell).translate(_AS_TYPED).strip(_CURRENCIES_AND_PERCENT)
    text = _CURRENCY_AFTER_SIGN.sub("", text)
    return {
        mark: float(text.translate(_AS_PLAIN[mark]))
        for mark, pattern in _NUMBER_BY_MARK.items()
        if pattern.fullmatch(text)
    }


def truth_by_mark(cell: Cell) -> dict[str, float]:
    """True and false as 1 and 0, for a column that is known to hold numbers."""
    return dict.fromkeys(".,", TRUTHS[name]) if (name := str(cell).lower()) in TRUTHS else {}


def is_percentage(cell: Cell) -> bool:
    return isinstance(cell, str) and "%" in cell


def marks_shown(cells: Iterable[Cell]) -> set[str]:
    """The decimal marks of those cells that are numbers under one mark only."""
    # Programs write exponents with a point whatever the language, so those say nothing.
    plain = (number_by_mark(cell) for cell in set(cells) if isinstance(cell, str) and "e" not in cell.lower())
    return {mark for values in plain if len(values) == 1 for mark in values}


def looks_like_date(cell: Cell) -> bool:
    return isinstance(cell, str) and not number_by_mark(cell) and bool(_DATE.match(cell) or _parts_of(cell))


@lru_cache(maxsize=2**14)
def _parts_of(text: str) -> dict[str, str] | None:
    """Of a date that leaves no doubt which part is its month."""
    return next((found.groupdict() for pattern in _MONTH_KNOWN if (found := pattern.fullmatch(text))), None)


def year_of(text: str) -> str:
    """A date's year as it is written, with two digits or four."""
    if found := YEAR_LAST.fullmatch(text):
        return found[4]
    return parts["year"] if (parts := _parts_of(text)) else text[:4] if _DATE.match(text) and text[:4].isdigit() else ""


def days_by_order(text: str, century: str = "") -> dict[str, float]:
    """Days since 1899-12-30 under each order, such as `d/m` or `m.d`, that gives a date. `""` needs no order.

    `century` goes before a year of two digits.
    """
    if len(year := year_of(text)) == 2:
        year = (century or "20") + year
    if found := YEAR_LAST.fullmatch(text):
        first, separator, second, _, clock = found.groups()
        days = {
            f"d{separator}m": _days_of_parts(year, second, first, clock),
            f"m{separator}d": _days_of_parts(year, first, second, clock),
        }
    elif found := _YEAR_FIRST.fullmatch(text):
        days = {"": _days_of_parts(*found.group(1, 3, 4, 5))}
    elif parts := _parts_of(text):
        month = str(_MONTHS.get(parts["month"].lower(), parts["month"]))
        days = {"": _days_of_parts(year, month, parts.get("day", "1"), parts.get("clock", ""))}
    else:
        days = {"": _days(text) if _PLAIN_DATE.match(text) else None}
    return {order: count for order, count in days.items() if count is not None}


def _days_of_parts(year: str, month: str, day: str, clock: str) -> float | None:
    try:
        # pandas would swap a day and a month that do not fit.
        return _days(date(int(year), int(month), int(day)).isoformat() + clock.removesuffix(" Uhr"))
    except ValueError:
        return None


def _days(text: str) -> float | None:
    try:
        return float(need("pandas").Timestamp(text).timestamp()) / SECONDS_A_DAY + DAYS_BEFORE_1970
    except ValueError:
        return None
