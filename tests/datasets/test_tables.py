import csv
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from pyarrow import parquet

import flatshot as fs
from flatshot import FlatshotError
from flatshot.datasets.tables import files as table_files
from flatshot.datasets.tables.cells import number_by_mark
from flatshot.datasets.tables.texts import as_text

ROLES = {"group": "patient", "target": "score", "time": "visit"}


@pytest.fixture
def frame():
    """Twelve patients with 4 to 15 visits. Each score is 100 times the patient plus the visit's number."""
    patient = np.repeat(np.arange(1, 13), np.arange(4, 16))
    visit = np.concatenate([np.arange(count) for count in range(4, 16)])
    return pd.DataFrame(
        {
            "patient": patient,
            "visit": pd.Timestamp("2024-01-05") + pd.to_timedelta(9 * visit, unit="D"),
            "dose": 1000.25 + 7.5 * (np.arange(len(visit)) % 11),
            "site": np.array(["Zürich", "Köln, Nord", "NA"])[patient % 3],
            "score": 100.0 * patient + visit + 0.5,
        }
    )


def drawn(source, **options):
    episodes = fs.datasets.load(source, **ROLES | options).train.sample(20)
    return episodes.support_x, episodes.support_y, episodes.query_x, episodes.query_y


def written(path, text):
    path.write_text(text, encoding="utf-8", newline="")
    return path


SAVED_AS = {
    "semicolons and decimal commas": lambda frame: frame.to_csv(sep=";", decimal=",", index=False),
    "tabs": lambda frame: frame.to_csv(sep="\t", index=False),
    "bars": lambda frame: frame.to_csv(sep="|", index=False),
    "all in quotes": lambda frame: frame.to_csv(sep=";", decimal=",", index=False, quoting=csv.QUOTE_ALL),
    "Excel's sep line": lambda frame: "sep=;\n" + frame.to_csv(sep=";", decimal=",", index=False),
    "title over semicolons": lambda frame: "Visits, 2024\n\n" + frame.to_csv(sep=";", decimal=",", index=False),
    "byte-order mark and CRLF": lambda frame: "\ufeff" + frame.to_csv(index=False, lineterminator="\r\n"),
    "title": lambda frame: "Visits, 2024\n\n" + frame.to_csv(index=False),
    "empty rows": lambda frame: frame.to_csv(index=False).replace("\n2,", "\n\n,,,,\n2,") + "\n\n",
    "exponents among commas": lambda frame: frame.to_csv(sep=";", decimal=",", index=False).replace("100,5", "1.005e2"),
    "row counter": lambda frame: frame.to_csv(),
    "other order and case": lambda frame: frame.iloc[:, ::-1].rename(columns=str.title).to_csv(index=False),
    "day first": lambda frame: frame.to_csv(index=False, date_format="%d/%m/%Y"),
    "years of two digits": lambda frame: frame.to_csv(index=False, date_format="%d/%m/%y"),
    "saved twice by pandas": lambda frame: frame.reset_index(names="Unnamed: 0").to_csv(),
    "hard spaces": lambda frame: frame.to_csv(index=False).replace(", Nord", ",\xa0Nord", 20),
    "month first": lambda frame: frame.to_csv(index=False, date_format="%m/%d/%Y"),
    "money": lambda frame: frame.assign(dose=frame.dose.map("${:,.2f}".format)).to_csv(index=False),
    "groups with a point": lambda frame: frame.astype({"patient": float}).to_csv(index=False),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_the_frame(frame, tmp_path, form):
    torch.testing.assert_close(drawn(written(tmp_path / "v[1].CSV", SAVED_AS[form](frame))), drawn(frame))


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("a\n12,5\n7,25\n", {"a": ["12,5", "7,25"]}),
        ("a\nyes; no\nx|y\n", {"a": ["yes; no", "x|y"]}),
        ("a;b\n1,5;2,5\n", {"a": ["1,5"], "b": ["2,5"]}),
        ("a;b (mg, total)\n1,5;x\n2,5;y\n", {"a": ["1,5", "2,5"], "b (mg, total)": ["x", "y"]}),
        ("a\tb\nwell, no, not yet\tx\nso, yes\ty\n", {"a": ["well, no, not yet", "so, yes"], "b": ["x", "y"]}),
        ("a\tb\n5\" disk\tx\nit's\ty\n", {"a": ['5" disk', "it's"], "b": ["x", "y"]}),
        ('a,b\n"say ""hi"";\nthen | go",p;q\n', {"a": ['say "hi";\nthen | go'], "b": ["p;q"]}),
        ('"a"\t"b"\n"1,5"\t"x;y"\n', {"a": ["1,5"], "b": ["x;y"]}),
    ],
)
def test_the_delimiter_is_told_from_what_cells_hold(tmp_path, text, columns):
    table = table_files.read_table(written(tmp_path / "v.txt", text), ["a"])
    assert {name: list(cells.distinct) for name, cells in table.columns.items()} == columns


@pytest.mark.parametrize(
    ("cell", "values"),
    [
        ("12,5", {",": 12.5}),
        ("0.500", {".": 0.5}),
        ("1234,567", {",": 1234.567}),
        ("4.500", {".": 4.5, ",": 4500}),
        ("+1,234.5", {".": 1234.5}),
        ("1\u202f234,5 €", {",": 1234.5}),
        *((code, {}) for code in ("2024_01", "13.01.2024", "1.2.3", "12 5", "Infinity")),
    ],
)
def test_thousands_marks_count_only_between_threes(cell, values):
    """General parsers drop such marks wherever they stand, and read 12,5 as 125 or the code 2024_01 as 202401."""
    assert number_by_mark(cell) == values


def test_parquet_and_workbooks_read_like_the_frame(frame, tmp_path):
    frame.set_index("patient").to_parquet(tmp_path / "v.parquet")
    with pd.ExcelWriter(tmp_path / "v.xlsx") as book:
        pd.DataFrame({"About": ["Visits"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)
    for name in ("v.parquet", "v.xlsx"):
        torch.testing.assert_close(drawn(tmp_path / name), drawn(frame))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1007.75", "about 1007", "row 3, column 'dose': 'about 1007' is not a finite number"),
        ("1007.75", "inf", "row 3, column 'dose'"),
        ("101.5", "high", "row 3, column 'score'"),
        ("2024-01-14", "2024-14-41", "row 3, column 'visit'"),
        ("2024-01-14", "", "row 3, has no 'visit'"),
        ("\n1,2024-01-14", "\n,2024-01-14", "row 3, has no 'patient'"),
        ("101.5", "101,5", "row 3, has 6 cells, and the header has 5"),
        ('Nord",101.5', "Nord,101.5", "row 3: .*quotation marks"),
        ("score", "points", "has no column 'score'; it has 'patient', 'visit'"),
        ("dose", "site", "two columns named 'site'"),
    ],
)
def test_a_bad_cell_is_named(frame, tmp_path, old, new, message):
    with pytest.raises(FlatshotError, match=f"v.csv.*{message}"):
        drawn(written(tmp_path / "v.csv", frame.to_csv(index=False).replace(old, new, 1)))


def test_points_are_decimal_where_nothing_says_otherwise(frame):
    frame["dose"], frame["score"] = np.resize([4.125, 950.125], len(frame)), frame.score // 1
    torch.testing.assert_close(drawn(frame.astype({"dose": str})), drawn(frame))


def test_what_could_be_read_two_ways_is_refused(frame):
    whole = frame.assign(score=frame.score // 1)
    with pytest.raises(FlatshotError, match="'1,234' could have a decimal or a thousands mark"):
        drawn(whole.assign(dose="1,234"))
    with pytest.raises(FlatshotError, match="could have the day or the month first"):
        drawn(frame.assign(visit=[f"0{1 + row % 9}/02/2024" for row in range(len(frame))]))


@pytest.mark.parametrize(
    ("dates", "message"),
    [(["24/01/13", "24/01/14", "24/01/15"], "year first or last"), (["13/01/55", "13/02/75"], "either century")],
)
def test_short_years_that_could_be_read_two_ways_are_refused(frame, dates, message):
    with pytest.raises(FlatshotError, match=message):
        drawn(frame.assign(visit=np.resize(dates, len(frame))))


def test_unreadable_files_are_refused(frame, tmp_path, monkeypatch):
    (tmp_path / "latin.csv").write_bytes(frame.to_csv().encode("cp1252"))
    (tmp_path / "bad.xlsx").write_text("no workbook")
    (tmp_path / "empty.csv").touch()
    frame.to_csv(tmp_path / "large.csv")
    monkeypatch.setattr(table_files, "MOST_CELLS", 100)
    messages = {
        "latin.csv": "line 2, is not UTF-8",
        "bad.xlsx": "as a table",
        "empty.csv": "empty",
        "large.csv": "limit",
    }
    for name, message in messages.items():
        with pytest.raises(FlatshotError, match=f"{name}.*{message}"):
            drawn(tmp_path / name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["dose"], "drop": ["site"]}, "not both"),
        ({"features": ["dose", "score"]}, "is the target"),
        ({"drop": ["dosage"]}, "no column 'dosage'"),
        ({"group": None}, "needs group"),
        ({"group": None, "time": None}, "values rather than classes"),
        ({"group": "site", "held_out": [2, 2]}, "each need a group"),
        ({"ways": 5}, "no ways"),
        ({"image_size": 8}, "this is a table"),
    ],
)
def test_options_that_do_not_fit_are_refused(frame, options, message):
    with pytest.raises(FlatshotError, match=message):
        drawn(frame, **options)


@pytest.mark.parametrize("time", ["visit", None])
def test_an_episode_is_one_group_with_no_row_twice(frame, class_counts, time):
    frame = frame.sample(frac=1, random_state=0)
    data = fs.datasets.load(frame, **ROLES | {"time": time}, shots=5, queries=4)
    assert class_counts(data) == [8, 2, 2]
    for group, support, support_mask, query, query_mask in rows_of(data.train):
        known, wanted = frame.iloc[support[support_mask]], frame.iloc[query[query_mask]]
        both = pd.concat([known, wanted])
        assert set(both.patient) == {int(data.train.classes[group])}
        assert both.index.is_unique
        assert len(known) == min(5, both.patient.iloc[0] + 2)
        assert len(wanted) > 0
        if time:
            assert known.visit.is_monotonic_increasing
            assert known.visit.max() < wanted.visit.min()


def rows_of(tasks):
    groups, support, query = tasks.choose(tasks.keys(100))
    return zip(groups, *(part.numpy() for part in (*support, *query)), strict=True)


def test_equal_times_are_never_parted(frame):
    frame["visit"] = frame.score % 100 // 3
    for _, support, support_mask, query, query_mask in rows_of(fs.datasets.load(frame, **ROLES, shots=2).train):
        assert frame.visit.iloc[support[support_mask]].max() < frame.visit.iloc[query[query_mask]].min()


def test_scaling_sees_only_training_groups(frame):
    data = fs.datasets.load(frame, **ROLES)
    held_out = ~frame.patient.astype(str).isin(data.train.classes)
    changed = frame.copy()
    changed.loc[held_out, ["dose", "score"]] *= 50
    changed.loc[held_out, "site"] = "Oslo"
    assert fs.datasets.load(changed, **ROLES).train.origin.inputs == data.train.origin.inputs
    assert data.train.origin.inputs["columns"][0]["mean"] == pytest.approx(frame.dose[~held_out].mean())


def test_gaps_are_filled_and_flagged_and_lost_rows_are_counted(frame):
    frame.loc[::4, "dose"], frame.loc[5:7, "score"] = np.nan, np.nan
    frame.loc[len(frame)] = [99, frame.visit[0], 1.0, "NA", 1.0]
    data = fs.datasets.load(frame, **ROLES)
    assert data.train.store.shape[1] == 2 + 3 + 1
    assert data.train.store[0, :2].tolist() == [0, 1]
    assert data.train.origin.inputs["columns"][1]["categories"] == ["köln, nord", "na", "zürich"]
    assert "left out 3 rows with no target" in data.notes
    assert data.notes[-1].startswith("left out 1 rows of groups")


def test_identifiers_are_not_taken_for_categories(frame):
    with pytest.raises(FlatshotError, match=r"column 'note'.*name it in drop"):
        drawn(frame.assign(note=[f"visit no. {row}" for row in range(len(frame))]))


def features_of(data):
    return [column["name"] for column in data.train.origin.inputs["columns"]]


RANDOM = np.random.default_rng(0)
ROW_NUMBERS = {
    "Unnamed: 0": np.arange(600) // 2,
    "counter": np.arange(1, 601),
    "in tens, backwards": np.arange(6000, 0, -10),
    "filtered": np.sort(RANDOM.choice(100_000, 600, replace=False)),
    "two files joined": np.arange(600) % 300,
    "by class": np.arange(600) // 30 * 1000 + RANDOM.permuted(np.arange(600).reshape(20, 30) % 30, axis=1).ravel(),
    "sample_id": RANDOM.choice(10**9, 600, replace=False),
    "patientId": np.arange(600) // 5,
    "filtered, with a row twice": np.sort(np.random.default_rng(2).choice(800, 599, replace=False))[[0, *range(599)]],
}
MEASUREMENTS = {
    "price": RANDOM.choice(10**7, 600, replace=False),
    "age": np.sort(RANDOM.integers(18, 90, 600)),
    "visit number": np.arange(600) % 30,
    "year": np.arange(1400, 2000),
    "treatment_id": np.arange(600) % 3,
    "depth": np.arange(600) / 8,
    "day": pd.date_range("2020-01-01", periods=600),
}


@pytest.fixture
def noise():
    return pd.DataFrame({"kind": np.arange(600) // 30, "noise": np.random.default_rng(1).normal(size=600)})


@pytest.mark.parametrize("name", ROW_NUMBERS)
def test_row_numbers_are_no_feature_unless_asked_for(noise, name):
    noise[name] = ROW_NUMBERS[name]
    data = fs.datasets.load(noise, target="kind")
    assert features_of(data) == ["noise"]
    assert data.notes[-1].endswith(f"unless named in features: {name}")
    assert features_of(fs.datasets.load(noise, target="kind", features=[name])) == [name]


def test_a_shuffled_counter_is_no_feature_and_measurements_and_times_are(noise):
    shuffled = noise.assign(n=range(600)).sample(frac=0.8, random_state=0)
    assert features_of(fs.datasets.load(shuffled, target="kind")) == ["noise"]
    assert set(features_of(fs.datasets.load(noise.assign(**MEASUREMENTS), target="kind"))) == {"noise", *MEASUREMENTS}
    assert features_of(fs.datasets.load(shuffled, group="kind", target="noise", time="n")) == ["n"]
    with pytest.raises(FlatshotError, match="but 'n', which numbers the rows"):
        fs.datasets.load(shuffled, group="kind", target="noise")


def test_a_measurement_that_the_table_is_sorted_by_is_a_feature(noise):
    by_price = noise.assign(price=MEASUREMENTS["price"]).sort_values("price")
    assert features_of(fs.datasets.load(by_price, target="kind")) == ["noise", "price"]


def test_names_that_differ_only_in_case_are_one(frame):
    frame["patient"] = "Pt-" + frame.patient.astype(str)
    frame["score"] = np.where(frame.dose > 1030, "high", "low")
    shouted = frame.copy()
    shouted.loc[::4, ["patient", "score"]] = shouted.loc[::4, ["patient", "score"]].map(str.upper)
    torch.testing.assert_close(drawn(shouted), drawn(frame))
    assert fs.datasets.load(shouted, **ROLES).train.labels == ["high", "low"]
    by_class = [fs.datasets.load(each, target="patient", ways=2) for each in (frame, shouted)]
    assert by_class[0].train.classes == by_class[1].train.classes
    assert by_class[1].notes[-1].startswith("took 'PT-1' for 'Pt-1'")


def test_no_text_is_used_twice():
    said = [{"say": f"{word} {number}", "intent": word} for word in "abcdefg" for number in (1, 1, 2, 3, 3)]
    said += [{"say": "Thanks", "intent": word} for word in "abcdefg"]
    data = fs.datasets.load(said, text="say", target="intent", ways=2)
    splits = data.train, data.val, data.test
    used = [said[row]["say"] for tasks in splits for name in tasks.classes for row in tasks.members(name)]
    assert sorted(used) == sorted({row["say"] for row in said})
    assert data.notes[-1] == "left out 20 rows whose text is a copy of another's"
    with pytest.raises(FlatshotError, match=r"has 3 examples but needs 4.*left out 20 rows"):
        fs.datasets.load(said, text="say", target="intent", ways=2, shots=3)


def test_groups_may_share_a_text_but_not_repeat_it():
    rated = [{"rater": rater, "say": say, "stars": rater + len(say)} for rater in range(5) for say in ("a", "a", "bb")]
    episodes = fs.datasets.load(rated, text="say", group="rater", target="stars").train.sample(10)
    assert episodes.support_mask.sum(1).tolist() == episodes.query_mask.sum(1).tolist() == [1] * 10


def test_a_table_is_known_by_its_content(frame, tmp_path):
    def digest(source, **options):
        return fs.datasets.load(source, **ROLES | options).test.origin.digest

    frame.to_excel(tmp_path / "v.xlsx")
    german = written(tmp_path / "v.csv", SAVED_AS["semicolons and decimal commas"](frame))
    assert digest(frame) == digest(german) == digest(tmp_path / "v.xlsx") == digest(frame, split_seed=1)
    changes = {"patient": 2, "visit": pd.Timestamp("2020-01-01"), "dose": 1.0, "site": "Oslo", "score": 1.0}
    changed = [frame.assign(**{name: frame[name].mask(frame.index == 0, value)}) for name, value in changes.items()]
    assert len({digest(each) for each in (frame, *changed)}) == 1 + len(changes)


def test_errors_are_in_the_targets_units(frame):
    learner = fs.Learner(fs.backbones.anchored_mlp(5), "maml", engine=fs.Engine("plain"))
    small, large = (fs.datasets.load(frame.assign(score=frame.score * k), **ROLES).test for k in (1, 1000))
    assert learner.evaluate(large, 5).mse == pytest.approx(1e6 * learner.evaluate(small, 5).mse, rel=1e-3)


def test_a_groups_classes_keep_their_numbers(frame):
    frame["score"] = np.where(frame.dose > 1030, "high", "low")
    tasks = fs.datasets.load(frame, **ROLES).train
    assert (tasks.ways, tasks.labels) == (2, ["high", "low"])
    support = tasks.choose(tasks.keys(8))[1].numbers
    assert torch.equal(tasks.sample(8).support_y, torch.tensor((frame.score == "low").to_numpy())[support].long())


def test_text_classes_are_tasks(class_counts):
    rows = pd.DataFrame([{"say": f"{word * 3} {number}", "intent": word} for word in "abcdefg" for number in range(4)])
    data = fs.datasets.load(rows, text="say", target="intent", ways=2)
    assert class_counts(data) == [3, 2, 2]
    episodes = data.train.sample(4)
    assert torch.equal((episodes.query_x @ episodes.support_x.mT).argmax(2), episodes.query_y)


def test_typeset_text_reads_as_typed():
    assert as_text(" It\u2019s \u201cfine\u201d\u2026") == 'It\'s "fine"...'


def test_arrays_take_groups():
    x, groups = np.arange(60.0)[:, None], np.arange(60) // 6
    episodes = fs.datasets.from_arrays(x, 2 * x[:, 0], groups=groups, times=-x[:, 0], shots=2).train.sample(9)
    assert torch.equal(episodes.query_y, 2 * episodes.query_x[..., 0])
    assert (episodes.support_x.amin(1) > episodes.query_x.amax(1)).all()
    assert fs.datasets.from_arrays(x, ["a", "b", "c"] * 20, groups=groups).test.ways == 3


def test_a_missing_extra_is_named(frame, tmp_path, monkeypatch):
    frame.to_csv(tmp_path / "v.csv")
    monkeypatch.setitem(sys.modules, "clevercsv.detect_pattern", None)
    with pytest.raises(FlatshotError, match=r"pip install 'flatshot\[tables\]'"):
        drawn(tmp_path / "v.csv")


def test_extras_are_imported_only_when_used():
    extras = {"pandas", "clevercsv", "transformers"}
    code = f"import sys, flatshot.experiments.train; sys.exit(len({extras} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_long_codes_in_parquet_keep_their_digits_beside_a_gap(tmp_path):
    codes = [2**60 + 1, None, 2**60 + 2]
    parquet.write_table(pyarrow.table({"code": codes}), tmp_path / "codes.parquet")
    cells = table_files.read_table(tmp_path / "codes.parquet", ["code"]).columns["code"]
    assert list(cells.distinct) == [codes[0], "", codes[2]]
