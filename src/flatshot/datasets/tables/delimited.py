"""Delimited text split by Arrow, which is many times as fast as the `csv` module, where the two would agree."""

import csv
from typing import Any

import numpy as np

from flatshot.core.extras import need

_BLOCK_BYTES = 2**22
_QUOTE = ord('"')


def split_columns(data: bytes, start: int, delimiter: str, count: int) -> list[Any] | None:
    """The rows from the line at `start` on, as `count` Arrow columns. An empty line is a row of empty cells.

    `None` if a row has another number of cells, a cell is too long or not UTF-8, or a quotation mark is out of place.
    """
    arrow, arrow_csv = need("pyarrow"), need("pyarrow.csv")
    # With the line's end before it, or Arrow would take a byte-order mark out of the first cell.
    body = memoryview(data)[start - 1 :]
    has_quotes = data.find(_QUOTE, start) >= 0
    if len(body) == 1 or (has_quotes and not _quotes_whole_cells(body, delimiter)):
        return None
    names = list(map(str, range(count)))
    try:
        table = arrow_csv.read_csv(
            arrow.py_buffer(body),
            arrow_csv.ReadOptions(column_names=names, use_threads=len(body) > _BLOCK_BYTES, block_size=_BLOCK_BYTES),
            arrow_csv.ParseOptions(delimiter=delimiter, newlines_in_values=has_quotes, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, arrow.large_string())),
        )
    except arrow.ArrowInvalid:
        return None
    offsets = (np.frombuffer(chunk.buffers()[1], np.int64) for column in table.columns for chunk in column.chunks)
    is_too_long = any(np.diff(each).max(initial=0) >= csv.field_size_limit() for each in offsets)
    return None if is_too_long else [column.combine_chunks() for column in table.slice(1).columns]


def _quotes_whole_cells(body: memoryview, delimiter: str) -> bool:
    """Arrow lets text follow a closing quote, and does not see an opening one after a space."""
    letters = np.frombuffer(body, np.uint8)
    quotes = np.flatnonzero(letters == _QUOTE)
    outside = letters.take(np.concatenate([quotes[::2] - 1, quotes[1::2] + 1]), mode="clip")
    return len(quotes) % 2 == 0 and bool(np.isin(outside, [_QUOTE, ord(delimiter), ord("\n")]).all())
