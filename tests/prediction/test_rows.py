"""A row means the same alone and in any batch, from a file or a frame."""

import csv
import io
import json
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import flatshot as fs
from flatshot.cli import main
from flatshot.core.inputs import InputSpec
from flatshot.prediction.readers import reader_for

STYLES = {"German": (";", ",", ".", "%d.%m.%Y"), "British": (",", ".", ",", "%d/%m/%y")}
STYLES |= {"American": ("\t", ".", ",", "%m/%d/%Y")}
ROW = {"patient": "007", "day": date(2024, 2, 1), "dose": 4500, "pain": "Mild", "ward": "01234"}


def visits():
    random = np.random.default_rng(0)
    return [
        {
            "patient": f"{patient:03}",
            "day": date(2024, 1 + visit // 2, 3 + 5 * visit),
            "dose": 500 * int(random.integers(2, 16)) + visit % 2 / 2,
            "pain": ["None", "Mild", "Severe"][random.integers(3)],
            "ward": ["01234", "00077", "1.10"][random.integers(3)],
            "score": 500 * int(random.integers(2, 9)) + visit % 2 / 2,
        }
        for patient in range(1, 9)
        for visit in range(6)
    ]


def written(rows, style, path="rows.csv"):
    delimiter, decimal, thousands, dates = STYLES[style]

    def spelled(value):
        if isinstance(value, int | float):
            return f"{value:,}".removesuffix(".0").translate(str.maketrans(".,", decimal + thousands))
        return value.strftime(dates) if isinstance(value, date) else value

    with Path(path).open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [rows[0], *([spelled(row[key]) for key in rows[0]] for row in rows)]
        )
    return path


def learner_of(source, **roles):
    data = fs.datasets.load(source, **roles)
    torch.manual_seed(0)
    (width,) = data.train.origin.inputs["shape"]
    model = fs.backbones.anchored_mlp(width) if data.train.unit else torch.nn.Linear(width, data.train.ways)
    learner = fs.Learner(model, "maml", engine=fs.Engine("plain"))
    learner.fit(data.train, 5, meta_batch=2)
    return learner


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A learner and a saved predictor for each style of training file, and for a frame."""
    folder, made = tmp_path_factory.mktemp("trained"), {}
    for style in (*STYLES, "frame"):
        source = pd.DataFrame(visits()) if style == "frame" else written(visits(), style, folder / f"{style}.csv")
        learner = learner_of(source, group="patient", target="score", time="day", categorical=["ward"], shots=3)
        learner.adapt([row for row in visits() if row["patient"] == "007"]).save(folder / style)
        made[style] = learner, fs.load_predictor(folder / style)
    return made


seeded = settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    phases=[Phase.generate],  # Shrinking takes minutes, and a batch is small enough to read.
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
rows = st.fixed_dictionaries(
    {
        "patient": st.just("007"),
        "day": st.dates(date(2023, 11, 1), date(2024, 5, 1)),
        "dose": st.none() | st.integers(1, 9000) | st.integers(1, 72_000).map(lambda eighths: eighths / 8),
        "pain": st.sampled_from(["None", "Mild", "SEVERE", "12", "new"]),
        "ward": st.sampled_from(["01234", "00077", "1.10", "5", "x", ""]),
    }
)


@pytest.mark.filterwarnings("ignore::flatshot.FlatshotWarning")
@seeded
@given(style=st.sampled_from(sorted(STYLES)), batch=st.lists(rows, min_size=1, max_size=5))
def test_any_row_predicts_the_same_alone_and_in_any_batch_from_a_file_or_a_frame(trained, style, batch):
    predictor = trained[style][1]
    meant = [predictor.predict(row)[0] for row in batch]
    iso = pd.DataFrame(batch).to_csv(index=False)
    answers = {
        "alone in a file": [predictor.predict(written([row], style))[0] for row in batch],
        "file": predictor.predict(written(batch, style)),
        "frame of text": predictor.predict(pd.read_csv("rows.csv", sep=STYLES[style][0], dtype=str)),
        "frame that pandas typed": predictor.predict(pd.read_csv(io.StringIO(iso), parse_dates=["day"])),
        "dicts, backwards": predictor.predict(batch[::-1])[::-1],
    }
    for form, answer in answers.items():
        np.testing.assert_allclose(answer, meant, atol=0.01, err_msg=form)


@pytest.mark.filterwarnings("ignore::flatshot.FlatshotWarning")
@seeded
@given(run=st.sampled_from([*STYLES, "frame"]), style=st.sampled_from(["German", "British"]), row=rows)
def test_a_file_from_elsewhere_is_read_as_it_was_meant_or_refused(trained, run, style, row):
    predictor = trained[run][1]
    row["day"] = row["day"].isoformat()
    try:
        answer = predictor.predict(written([row], style))
    except fs.FlatshotError as refusal:
        assert "row 2, column 'dose'" in str(refusal)
    else:
        assert answer == pytest.approx(predictor.predict(row), abs=0.01)


def read(predictor, source):
    items = predictor.reader.gather(source)
    return dict(zip(["day", "dose", "pain", "ward"], items.values[0].tolist(), strict=True))


@pytest.mark.parametrize(
    ("run", "cell", "value"),
    [
        ("German", {"dose": "4.500"}, 4500),
        ("German", {"dose": "4,500"}, 4.5),
        ("German", {"dose": "12.5"}, 12.5),
        ("British", {"dose": "4.500"}, 4.5),
        ("British", {"dose": "4,500"}, 4500),
        ("British", {"dose": np.float32(4.125)}, 4.125),
        ("British", {"day": "13/01/24"}, 45304),
        ("British", {"day": "01/02/24"}, 45323),
        ("American", {"day": "01/02/24"}, 45293),
        ("American", {"day": "01.02.2024 18:00"}, 45323.75),
        ("frame", {"day": "13/01/24"}, 45304),
        ("frame", {"day": "13-Jan-24"}, 45304),
        ("frame", {"day": 45304}, 45304),
        ("frame", {"day": 20240113}, 45304),
        ("German", {"pain": "None"}, 1),
        ("German", {"ward": 1234}, 1),
        ("German", {"ward": "1234.0"}, 1),
        ("German", {"ward": 1.1}, 2),
    ],
)
def test_a_cell_has_the_value_that_training_gave_it(trained, run, cell, value):
    assert read(trained[run][1], ROW | cell)[next(iter(cell))] == value


@pytest.mark.parametrize(
    ("run", "cell", "message"),
    [
        ("German", {"dose": "450.125"}, "write it as 450125 or 450.1250"),
        ("German", {"dose": "2024-01-31"}, "not a finite number"),
        ("German", {"day": "01/02/2024"}, "day or the month first"),
        ("German", {"day": "2024-13-01"}, "not a date"),
        ("German", {"day": 12}, "not a date"),
        ("British", {"day": "01/13/24"}, "does not have the day first"),
    ],
)
def test_a_doubtful_cell_is_refused_whatever_is_beside_it(trained, run, cell, message):
    with pytest.raises(fs.FlatshotError, match=f"row 2, column '{next(iter(cell))}'.*{message}"):
        trained[run][1].predict([ROW | {"dose": "1.234,5", "day": "13/01/2024"}, ROW | cell])


@pytest.mark.parametrize(("run", "style", "dose"), [("German", "British", 4.125), ("British", "German", 4125)])
def test_a_file_is_not_read_in_another_language(trained, run, style, dose):
    with pytest.raises(fs.FlatshotError, match=r"'4\.125' could have a decimal or a thousands mark"):
        trained[run][1].predict(written([ROW | {"dose": dose, "day": "2024-02-01"}], style))


def test_the_size_of_a_column_settles_a_file_with_another_delimiter():
    small = [row | {"dose": row["dose"] / 1000} for row in visits()]
    learner = learner_of(written(small, "British"), target="patient", features=["dose"], ways=2)
    Path("other.csv").write_text("dose;note\n3.158;\n3,158;\n")
    assert learner.adapt(small[:12]).reader.gather("other.csv").values.tolist() == [[3.158], [3.158]]


def test_examples_are_read_as_in_training(trained):
    """No cell here shows its decimal mark, or which of its day and month comes first."""
    examples = [ROW | {"day": date(2024, 3, 1), "score": 4000}, ROW | {"day": date(2024, 2, 5), "score": 2000}]
    for style in STYLES:
        assert trained[style][0].adapt(written(examples, style)).output_spec.level == 4000


def test_a_row_that_lacks_a_key_is_refused_in_a_batch_too(trained):
    predictor = trained["frame"][1]
    with pytest.raises(fs.FlatshotError, match="row 2 has no column 'dose'"):
        predictor.predict([ROW, {key: value for key, value in ROW.items() if key != "dose"}])
    first, second = predictor.predict([ROW, {key.replace("dose", "Dose"): value for key, value in ROW.items()}])
    assert first == pytest.approx(second)


def test_a_group_is_known_however_pandas_typed_it(trained, command):
    learner, predictor = trained["German"]
    assert predictor.predict(ROW | {"patient": 7.0}) == predictor.predict(ROW)
    with pytest.raises(fs.FlatshotError, match="adapted to patient '007'"):
        predictor.predict(ROW | {"patient": 70})
    learner.save("run")
    support = written(visits(), "German", "support.csv")
    (row,) = command("predict", "run", "--support", support, written([ROW | {"patient": 7}], "German"))
    assert row["prediction"] == pytest.approx(predictor.predict(ROW)[0], abs=0.01)


def test_codes_that_pandas_would_confuse_are_asked_for_as_text():
    frame = pd.DataFrame(visits()).replace({"00077": "1234"})
    learner = learner_of(frame, group="patient", target="score", categorical=["ward"], shots=3)
    predictor = learner.adapt(frame[frame.patient == "007"])
    assert [read(predictor, ROW | {"ward": code})["ward"] for code in ("01234", "1234")] == [0, 2]
    with pytest.raises(fs.FlatshotError, match="row 1, column 'ward': '1234' stands for several codes"):
        predictor.predict(ROW | {"ward": 1234})


def test_an_unseen_category_is_told_of(trained, capsys):
    predictor, unseen = trained["German"][1], [ROW, ROW | {"pain": "Dull"}, ROW | {"pain": "Sharp"}]
    with pytest.warns(fs.FlatshotWarning, match="row 2, column 'pain': 'Dull' was not seen in training"):
        predictor.predict(unseen)
    with pytest.warns(fs.FlatshotWarning, match="'' is read as 'none'"):
        assert predictor.predict(ROW | {"pain": None}) == predictor.predict(ROW | {"pain": "None"})
    predictor.save("saved")
    assert main(["predict", "saved", written(unseen, "German")]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: rows.csv, row 3, column 'pain': 'Dull' was not seen")


def test_one_column_may_have_decimal_commas():
    source = written(visits(), "German")
    predictor = learner_of(source, target="patient", features=["dose"], ways=2).adapt(visits()[:12])
    Path("one.csv").write_text("dose\n12,5\n  \n4.500\n")
    assert predictor.reader.gather("one.csv").values.tolist() == [[12.5], [4500]]


def test_blank_text_gets_no_label(train, command):
    words = ["refund", "balance", "transfer", "card", "login", "limit"]
    said = pd.DataFrame([(f"{word} {end}", word) for word in words for end in "?!."], columns=["say", "intent"])
    said.to_csv("said.csv", index=False)
    train("said.csv", "--text", "say", "--target", "intent", "--ways", 2)
    predictor = fs.load("run").adapt(["a refund", " ", "my card"], [1, 1, 2])
    texts = ["refund", "", " \u200b", None, np.nan, "card"]
    for given_as in (texts, pd.Series(texts), pd.DataFrame({"say": texts})):
        assert predictor.predict(given_as).tolist() == [1, None, None, None, None, 2]
    assert np.isnan(predictor.predict_proba(texts)).all(1).tolist() == [False, True, True, True, True, False]
    classifier = fs.FewShotClassifier("run").fit(said.say, said.intent)
    assert classifier.predict(["", "card"]).tolist() == [None, "card"]

    pd.DataFrame({"say": ["refund", "", "card"]}).to_csv("new.csv", index=False)
    answers = command("predict", "run", "--support", "said.csv", "new.csv", "--out", "out.csv")
    assert [row["prediction"] for row in answers] == ["refund", None, "card"]
    assert Path("out.csv").read_text(encoding="utf-8-sig").splitlines()[2] == "," * 8


def reader_of(path, cells):
    """What reads the column `x`, after training on these cells."""
    frame = pd.DataFrame({"kind": np.arange(60) // 10, "x": [cells[row % len(cells)] for row in range(60)]})
    inputs = fs.datasets.load(saved(frame, path), target="kind", ways=2).train.origin.spec.to_json()
    return reader_for(InputSpec.from_json(json.loads(json.dumps(inputs))), torch.float32)


def saved(frame, path):
    if path and path.endswith(".xlsx"):
        frame.to_excel(path, index=False)
    elif path:
        frame.to_csv(path, index=False, sep="\t" if path.endswith(".tsv") else ",")
    return path or frame


def values_of(reader, path, cells):
    return reader.gather(saved(pd.DataFrame({"x": cells, "note": "-x"}), path)).values[:, 0].tolist()


SIGNED, FRACTIONS = ["1%", "7%", "12%", "0%", "100%"], [0.01, 0.07, 0.12, 0, 1]


@pytest.mark.parametrize(
    ("trained_from", "training", "given_as", "cells", "values"),
    [
        ("a.csv", SIGNED, "b.xlsx", FRACTIONS, [1, 7, 12, 0, 100]),
        ("a.xlsx", FRACTIONS, "b.csv", SIGNED, FRACTIONS),
        ("a.csv", SIGNED, None, [0.12, 12, "12 %"], [12, 12, 12]),
        ("a.csv", SIGNED, "b.xlsx", [12], [12]),
        ("a.csv", [1, 7, 100], "b.csv", SIGNED, [1, 7, 12, 0, 100]),
        ("a.csv", [2.5, 3.5, 6], "b.csv", ["4%"], [4]),
        ("a.csv", ["12%", "15%", 0.2], "b.csv", [0.2], [20]),
        (None, [1000, 4400], "b.csv", ["4,500"], [4500]),
        (None, [True, False], "b.csv", [1, 0, 1.0, "WAHR", "FALSCH"], [1, 0, 1, 1, 0]),
        (None, [1, 0], None, [True, False], [1, 0]),
        ("a.csv", ["-$12.50", "$3.00"], "b.csv", ["-$1,200.50", "1\u2019234.5"], [-1200.5, 1234.5]),
        (None, pd.to_timedelta([1, 2], unit="D"), "b.csv", pd.to_timedelta([36, -6], unit="h"), [1.5, -0.25]),
    ],
)
def test_a_number_keeps_its_scale_from_one_form_to_another(trained_from, training, given_as, cells, values):
    assert values_of(reader_of(trained_from, training), given_as, cells) == values


@pytest.mark.parametrize(
    ("training", "cell", "message"),
    [
        (SIGNED, 1, "write it as 1% or 100%"),
        ([0.2, 0.9], "0.5%", "write it as 0.5 or 0.005"),
        ([1000, 8000], "4.500", "write it as 4500 or 4.5000"),
    ],
)
def test_a_number_of_doubtful_scale_is_refused(training, cell, message):
    with pytest.raises(fs.FlatshotError, match=message):
        values_of(reader_of(None, training), "b.tsv", [cell])


def test_thousands_points_are_not_taken_for_decimals_in_training():
    with pytest.raises(fs.FlatshotError, match=r"write it as 4500 or 4\.5000"):
        reader_of("a.tsv", ["4.500", "3.251", "800"])
    for cells in (["4.500", "800.000", "0"], ["4.125", "800"]):
        assert values_of(reader_of("a.tsv", cells), "b.tsv", cells) == list(map(float, cells))


@pytest.mark.parametrize(
    ("cell", "day"),
    [
        ("Jan 13 2024", "2024-01-13"),
        ("13JAN2024", "2024-01-13"),
        ("13/Jan/24", "2024-01-13"),
        ("1st Feb. 2024", "2024-02-01"),
        ("Saturday, January 13, 2024 6:00 PM", "2024-01-13 18:00"),
        ("Sat, 13 Jan 2024 18:00:00 GMT", "2024-01-13 18:00"),
        ("2. März 2024, 18:00 Uhr", "2024-03-02 18:00"),
        ("2 Okt 2024", "2024-10-02"),
        ("2. 1. 2024", "2024-01-02"),
        ("May 2024", "2024-05-01"),
        ("05/2024", "2024-05-01"),
        ("02-Feb-70", "1970-02-02"),
    ],
)
def test_a_date_is_no_category_however_it_is_spelled(cell, day):
    expected = (pd.Timestamp(day) - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
    assert values_of(reader_of(None, [cell, "2000-01-01"]), None, [cell]) == [expected]


def test_a_year_of_two_digits_takes_its_century_from_training():
    born = reader_of(None, ["13/01/1925", "13/01/1960"])
    assert values_of(born, None, ["13/01/45", "13-Jan-30"]) == values_of(born, None, ["1945-01-13", "1930-01-13"])
    with pytest.raises(fs.FlatshotError, match="either century"):
        reader_of(None, ["13/01/45", "14/01/85"])


def test_rows_are_the_same_as_columns_as_a_series_and_under_any_index(trained):
    predictor, frame = trained["frame"][1], pd.DataFrame([ROW, ROW | {"dose": 2000}])
    expected, indexed = predictor.predict(frame), frame.set_index(["day", "dose"])
    for form in (frame.to_dict("list"), indexed.assign(dose=[4500, 2000]), indexed.assign(day=ROW["day"])):
        np.testing.assert_allclose(predictor.predict(form), expected)
    assert predictor.predict(frame.iloc[1]) == pytest.approx(expected[1:])
    with pytest.raises(fs.FlatshotError, match="several values for 'pain'"):
        predictor.predict(ROW | {"pain": ["Mild", "Severe"]})


def test_a_table_of_texts_is_not_taken_for_one_text():
    said = pd.DataFrame([(f"{word} {end}", word) for word in "abcdef" for end in "?!."], columns=["say", "intent"])
    learner = learner_of(said, text="say", target="intent", ways=2)
    predictor = learner.adapt(said[:6].to_dict("list"))
    assert predictor.classes == ["a", "b"]
    said[:2].to_csv("new.txt", sep="\t", index=False)
    for form in ("new.txt", {"say": ["a ?", "a !"]}):
        assert predictor.reader.gather(form).values == ["a ?", "a !"]
    assert predictor.reader.gather(said.iloc[0]).values == ["a ?"]


def test_a_file_that_shows_another_decimal_mark_is_not_read_with_the_trained_one():
    with pytest.raises(fs.FlatshotError, match=r"row 3.*write it as 2256 or 2\.2560"):
        values_of(reader_of("a.csv", [1200.5, 4000]), "b.csv", ["1.234,5", "2.256"])
