"""What is done to a whole column at once gives what cell by cell does, to the last bit."""

import numpy as np
import pandas as pd
import pytest
import torch

import flatshot as fs
from flatshot.datasets.coded import Coded
from flatshot.datasets.identity import content_key, content_keys, digest_of
from flatshot.datasets.ragged import Ragged
from flatshot.datasets.tables import cells, files
from flatshot.datasets.tables.bulk import Cells, of_series
from flatshot.datasets.tables.readings import fit_quantities, holds_quantities

RANDOM = np.random.default_rng(0)
NUMBERS = pd.Series(RANDOM.normal(size=120) * 10.0 ** RANDOM.integers(-1, 5, 120))
TIMES = pd.Series(pd.Timestamp("1969-12-01") + pd.to_timedelta(RANDOM.integers(5 * 10**12, size=120), "us"))
SPELLED = {
    **{form: NUMBERS.map(form.format) for form in ("{}", "{:.3f}", "{:+,.2f}", "{:e}", "${:,.0f}", " {:.1f} %")},
    "commas": NUMBERS.map("{:,.3f} €".format).str.translate(str.maketrans(",.", ".,")),
    **{
        form: TIMES.dt.strftime(form)
        for form in ("%Y-%m-%d %H:%M:%S.%f", "%Y-%m-%dT%H:%M:%S-05:30", "%d.%m.%y %H:%M Uhr", "%m/%d/%Y %I:%M %p")
    },
}
ODD = ["", "#00", "#01", "0.500", "4.500", "800", "-0", "12%", "1e999", "\uff11", "45000", "1970-01-05 24:00"]
TYPED = {
    "floats": NUMBERS,
    "single floats": NUMBERS.astype("float32"),
    "zeros": 0 * NUMBERS,
    "long integers": pd.Series(2**62 + RANDOM.integers(1000, size=120)),
    "times": TIMES,
    "days": TIMES.dt.floor("D"),
    "nanoseconds": TIMES.dt.as_unit("ns") + pd.Timedelta(1, "ns"),
    "UTC": TIMES.dt.tz_localize("UTC"),
    "Berlin": TIMES.dt.tz_localize("Europe/Berlin"),
    "categories": (NUMBERS // 1000).astype("category"),
    "truths": NUMBERS > 0,
}


def understood(column):
    table = files.Table("it", {"a": column}, np.arange(len(column)), ",")
    try:
        reading = fit_quantities(table, "a")
        outcome = reading, reading.read(table, "a").numpy().tobytes()
    except fs.FlatshotError as error:
        outcome = str(error)
    return outcome, holds_quantities(table, "a"), column.gaps().tolist(), list(column.distinct)


def one_by_one(series):
    return Cells(Coded.of("" if pd.isna(value) else cells.as_cell(value) for value in series.astype(object)))


@pytest.mark.parametrize("form", SPELLED)
def test_text_reads_as_it_does_cell_by_cell(form):
    for odd in ODD:
        series = SPELLED[form].mask(NUMBERS.index == 7, odd)
        assert understood(of_series(series)) == understood(one_by_one(series))


@pytest.mark.parametrize("kind", TYPED)
def test_a_typed_column_reads_as_it_does_cell_by_cell(kind):
    for series in (TYPED[kind], TYPED[kind].mask(NUMBERS.index % 9 == 0)):
        assert understood(of_series(series)) == understood(one_by_one(series))


@pytest.mark.parametrize(
    ("body", "is_regular"),
    [
        ('1,"x,""y""\nz"\n\n,\n-,-\n"",2', True),
        ("\ufeff1, 2\r\n3,4\r5,6\r\n", True),
        ('1, "x,y"\n', False),
        ('1,5" disk\n', False),
        ('1,"x"y\n', False),
        ('1,"x\n', False),
        ("1,2\n  \n3,4,\n", False),
        ("1,2,3\n", False),
        pytest.param(f"1,{'x' * 140_000}\n", False, id="long"),
    ],
)
def test_arrow_splits_a_file_as_csv_does(tmp_path, monkeypatch, body, is_regular):
    def read():
        try:
            table = files.read_table(tmp_path / "a.csv", ["a"])
        except fs.FlatshotError as error:
            return str(error)
        return table.rows.tolist(), {name: list(column.distinct) for name, column in table.columns.items()}

    (tmp_path / "a.csv").write_bytes(f'"A\ntitle",\na,b\n0,0\n{body}'.encode())
    regular, taken = files._read_regular, []
    monkeypatch.setattr(files, "_read_regular", lambda *given: taken.append(regular(*given)))
    by_csv = read()
    monkeypatch.undo()
    assert read() == by_csv
    assert [table is not None for table in taken] == [is_regular]


def test_a_long_column_is_not_read_cell_by_cell(tmp_path):
    random, count = np.random.default_rng(0), 20_000
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(10**6, size=count), "s")
    frame = pd.DataFrame({"g": random.integers(9, size=count), "t": times, "y": random.normal(size=count) * 100})
    frame.round({"y": 3}).to_csv(tmp_path / "a.csv", index=False)
    cells.number_by_mark.cache_clear()
    fs.datasets.load(tmp_path / "a.csv", group="g", time="t", target="y")
    assert cells.number_by_mark.cache_info().misses < 200


def test_columns_have_the_digests_and_keys_of_their_rows():
    names, numbers = ['a", \n', "é\u2028", "", "é\u2028"], [0.1, float("nan"), -0.0, 1e22]
    assert digest_of([Coded.of(names), 1], {"a": Coded.of(names[:1])}) == digest_of([names, 1], {"a": names[:1]})
    assert content_keys([names, numbers]) == [content_key(list(row)) for row in zip(names, numbers, strict=True)]
    assert digest_of(torch.arange(9)[::2]) == digest_of(np.arange(0, 9, 2, dtype=np.int64))


def test_groups_together_give_what_each_does_alone():
    sizes = [1, 2, 2, 7, 7, 7, 40, 40, 1000, 1000]
    groups, values = torch.randperm(sum(sizes)).split(sizes), torch.randn(sum(sizes), dtype=torch.float64)
    ragged, days = Ragged.of(groups), values.round()
    assert ragged.looked_up(values).centred().equal(torch.cat([values[rows] - values[rows].mean() for rows in groups]))
    assert ragged.sorted_by(days).values.equal(torch.cat([rows[days[rows].argsort(stable=True)] for rows in groups]))
    assert ragged.looked_up(days).varies().tolist() == [len(days[rows].unique()) > 1 for rows in groups]
