"""The code in the README and the docs runs, and so does that of the released manual."""

import re
import tomllib
from pathlib import Path

import pages
import pandas as pd
import pytest
import reader

RELEASED = pages.ROOT / "tests/stored_runs/manual-0.1.0"
TRAINED = "learner.steps_taken"


def name_of(page):
    return page.relative_to(RELEASED.parent if page.is_relative_to(RELEASED) else pages.ROOT).as_posix()


def code_of(page):
    return {str(block.commands or block.text) for block in pages.blocks(page) if block.commands or block.is_program}


CURRENT = pages.manual()
# A released page whose code is all still on one page, word for word, runs as that page.
PAGES = CURRENT + [
    page for page in sorted(RELEASED.rglob("*.md")) if not any(code_of(page) <= code_of(each) for each in CURRENT)
]


def trains(page):
    assert reader.follow(page, TRAINED)[1] > 0


def classifies_images(page):
    printed, classes = reader.follow(page, "predictor.classes")
    assert "nearest class mean: accuracy" in printed
    assert len(re.findall(r"new/\S+ +(bicycle|fox|whale) +[01]", printed)) >= 3 * 2
    assert classes == ["bicycle", "fox", "whale"]
    assert Path("model.onnx").is_file()


def classifies_text(page):
    printed, answers = reader.follow(page, "answers.tolist()")
    assert re.search(r"parcel.* +delivery +0", printed)
    assert answers == ["password", "invoice"]


def predicts_new_patients(page):
    printed, later, truth, spread, trained_on, inputs = reader.follow(
        page, "later", "truth", "visits.total_UPDRS.std()", "learner.trained_classes", "repr(learner.origin.inputs)"
    )
    assert "support mean: mse" in printed
    assert not set(later["subject#"].astype(str)) & set(trained_on)
    assert "'age'" in inputs and "'motor_UPDRS'" not in inputs
    assert abs(pd.read_csv("predictions.csv").prediction - truth.to_numpy()).mean() < spread


def takes_a_part_from_training_to_prediction(page):
    printed, steps, scale, weights = reader.follow(
        page, "run.steps_taken", "run.method.head.scale", "run.state_dict()['meta_model.parts.head.learned'].tolist()"
    )
    assert len(Path("my_parts.py").read_text().splitlines()) < 50
    assert (steps, scale) == (4, 20) and set(weights) != {1}  # The second training extended the first one's three.
    assert "scale" in tomllib.loads(Path("tuning/config.toml").read_text())
    assert "cosine-net − protonet" in printed
    adapted, saved = re.findall(r"unknown\.png +class\d +\S+", printed)
    assert adapted == saved


def agrees_with_higher(page):
    pytest.importorskip("higher")
    assert reader.follow(page, "float(model[0].weight.grad.norm())")[1] > 0  # The page itself compares the two.


CHECKS = {
    "docs/new-method.md": takes_a_part_from_training_to_prediction,
    "docs/porting.md": agrees_with_higher,
    "docs/tour.md": trains,
    "docs/python.md": trains,
    "docs/comparing.md": trains,
    "docs/guides/images.md": classifies_images,
    "docs/guides/text.md": classifies_text,
    "docs/guides/tables.md": predicts_new_patients,
}
# A released page keeps its namesake's check, unless that page now has another example.
RELEASED_CHECKS = {
    f"{RELEASED.name}/{name}": check for name, check in (CHECKS | {"docs/new-method.md": trains}).items()
}


def test_every_command_parses(subtests):
    commands = [(page, command) for page in PAGES for block in pages.blocks(page) for command in block.commands]
    assert commands
    for page, command in commands:
        with subtests.test(f"{name_of(page)}: flatshot {' '.join(command)}"):
            reader.parse(command)


def test_the_projects_files_that_commands_name_exist():
    shell = "".join(block.text for page in CURRENT for block in pages.blocks(page) if block.language == "sh")
    named = re.findall(r"(?<!\S)(?:benchmarks|scripts|tests)/[\w./-]+", shell)
    assert named and not [name for name in named if not (pages.ROOT / name).exists()]


@pytest.mark.parametrize("page", list(filter(pages.has_steps, PAGES)), ids=name_of)
def test_a_page_runs_from_top_to_bottom(page):
    (CHECKS | RELEASED_CHECKS).get(name_of(page), reader.follow)(page)


@pytest.mark.parametrize(
    ("page", "command"),
    [
        ("command-line.md", "train digits --out run --config file.toml"),
        ("reproducing.md", "reproduce file.toml --cell cml/5-shot"),
    ],
)
def test_a_toml_file_of_the_released_manual_is_still_read(page, command):
    (block,) = (block for block in pages.blocks(RELEASED / "docs" / page) if block.language == "toml")
    Path("file.toml").write_text(block.text, encoding="utf-8")
    assert re.search("sharp-maml on digits|co-learner's weight", reader.run_command(command.split()))


def test_the_pages_with_checks_of_their_own_exist():
    assert set(CHECKS) <= set(map(name_of, filter(pages.has_steps, CURRENT)))


def test_few_blocks_are_excused():
    found = [block for page in CURRENT for block in pages.all_blocks(page)]
    assert sum(block.text.startswith(pages.NOT_RUN) for block in found) <= len(found) / 10
