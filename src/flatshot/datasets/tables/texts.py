"""A column or a list of texts, as they were typed."""

import re
from collections.abc import Iterable
from numbers import Real

from flatshot.core.errors import FlatshotError
from flatshot.core.extras import need
from flatshot.datasets.tables.cells import as_cell
from flatshot.datasets.tables.files import Table

_AS_TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\xa0", "''\"\"-- ") | {0x2026: "..."}
_INVISIBLE = re.compile(r"[\s\u200b-\u200f\u2060\ufeff]*")


def read_texts(table: Table, column: str) -> list[str]:
    return table.columns[table.find(column)].distinct.map(as_text).tolist()


def as_texts(values: Iterable[object]) -> list[str]:
    """None and NaN, which are how pandas gives an empty cell, are blank."""
    texts = []
    for number, value in enumerate(values):
        if isinstance(value, str | Real) and value == value:
            texts.append(as_text(value))
        elif need("pandas").isna(value) is True:
            texts.append("")
        else:
            raise FlatshotError(f"input {number} is a {type(value).__name__}; give texts, or a table of them")
    return texts


def as_text(value: object) -> str:
    """With the quotes, dashes and spaces that a word processor put in as they were typed. Empty if nothing shows."""
    text = str(as_cell(value)).translate(_AS_TYPED)
    return "" if _INVISIBLE.fullmatch(text) else text
