"""A run knows its data by content: the same data anywhere is the same, and other data in its place is refused."""

import csv
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import flatshot as fs
from flatshot.core import prng
from flatshot.experiments.run_tasks import tasks_for

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")
QUICK = "--ways 2 --method maml --episodes 60 --validation-episodes 2 --meta-batch 2 --width 2 --path plain"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLATSHOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("flatshot.experiments.comparison._cost_of_a_step", lambda _: {"ms_per_step": 1, "peak_mib": 1})


def write_classes(folder, numbers, seed=0, images=5):
    for number in numbers:
        Path(folder, str(number)).mkdir(parents=True, exist_ok=True)
        for image, pixels in enumerate(np.random.default_rng([seed, number]).integers(256, size=(images, 8, 8))):
            Image.fromarray(pixels.astype("u1")).save(Path(folder, str(number), f"{image}.bmp"))


@pytest.fixture
def scored(run):
    def classes_scored_by(command):
        run(f"{command} --list queries.csv")
        with Path("queries.csv").open(encoding="utf-8-sig") as file:
            classes = {row.get("group", row["target"]) for row in csv.DictReader(file)}
        Path("queries.csv").unlink()
        return classes

    return classes_scored_by


@pytest.fixture
def moved(run):
    """A run whose split is not the default one, and whose data is now in `moved`."""
    write_classes("data", range(15))
    result = run(f"train data --split-seed 7 --queries 3 --steps 1 --out run {QUICK}")
    data = fs.datasets.load("data", ways=2, split_seed=7)
    assert set(fs.datasets.load("data", ways=2).test.classes) & set(data.train.classes)
    Path("data").rename("moved")
    return SimpleNamespace(
        result=result, **{name: set(getattr(data, name).classes) for name in ("train", "val", "test")}
    )


def test_moved_data_keeps_its_split_and_its_score(moved, run, refused, scored):
    assert "say where it is with --data" in refused("evaluate run")
    assert run("evaluate run --data moved")["accuracy"] == moved.result["accuracy"]
    assert scored("evaluate run --data moved --split val") == moved.val


def test_moved_data_that_gained_and_lost_files_keeps_its_split(moved, run, scored):
    write_classes("moved", [int(min(moved.train))], images=7)
    Path("moved", max(moved.train), "0.bmp").unlink()
    assert run("evaluate run --data moved")["accuracy"] == moved.result["accuracy"]
    for image in (1, 2):  # Now too few for the run's three queries.
        Path("moved", min(moved.test), f"{image}.bmp").unlink()
    assert scored("evaluate run --data moved") == moved.test


def test_moved_data_that_gained_and_lost_classes_keeps_its_split(moved, refused, scored):
    for name in (min(moved.test), *moved.val):
        shutil.rmtree(Path("moved", name))
    assert scored("evaluate run --data moved") == moved.test - {min(moved.test)}
    assert "split has 2 others but needs 3" in refused("evaluate run --data moved --ways 3")
    write_classes("moved", range(15, 45))
    assert scored("evaluate run --data moved") & set(map(str, range(15))) <= moved.test


def test_a_trained_class_is_known_under_another_name(moved, scored):
    write_classes("other/train", range(100, 104), seed=1)
    write_classes("other/test", range(104, 106), seed=1)
    shutil.copytree(Path("moved", min(moved.train)), "other/test/renamed")
    assert scored("evaluate run --data other") == {"104", "105"}


def test_the_runs_own_train_folder_is_not_a_test(run, refused):
    for split, numbers in {"train": range(8), "val": (8, 9), "test": (10, 11)}.items():
        write_classes(f"data/{split}", numbers)
    run(f"train data --steps 1 --out run {QUICK}")
    assert "trained on 8 of the 8 classes" in refused("evaluate run --data data/train")


def test_other_data_whose_classes_have_the_same_names_is_other_data(moved, scored):
    write_classes("fewer", range(6), seed=1, images=2)
    assert scored("evaluate run --data fewer") == set(fs.datasets.load("fewer", ways=2).test.classes)
    write_classes("split/test", map(int, moved.train), seed=1)
    write_classes("split/train", map(int, moved.val | moved.test), seed=1)
    assert scored("evaluate run --data split") == moved.train


def test_more_images_of_the_same_classes_are_split_as_the_run_was(moved, scored):
    write_classes("more", range(15), seed=1)
    assert scored("evaluate run --data more") == moved.test


def test_a_few_images_of_some_of_the_same_classes_are_split_as_the_run_was(run, scored):
    write_classes("data", range(15), images=20)
    run(f"train data --split-seed 7 --steps 1 --out run {QUICK} --episodes 2")
    write_classes("few", range(14), images=3)
    assert scored("evaluate run --data few") == set(fs.load("run").origin.held_out["test"]) - {"14"}


def test_a_named_class_is_known_in_other_images(run, refused, scored):
    def write_birds(folder, numbers, seed):
        write_classes(folder, numbers, seed)
        for number in numbers:
            Path(folder, str(number)).rename(Path(folder, f"bird{number}"))

    for split, numbers in {"train": range(8), "val": (8, 9), "test": (10, 11)}.items():
        write_birds(f"data/{split}", numbers, seed=0)
    run(f"train data --steps 1 --out run {QUICK} --episodes 2")
    write_birds("flat", range(12), seed=1)
    assert scored("evaluate run --data flat") == {"bird10", "bird11"}
    write_birds("trained", range(8), seed=1)
    assert "trained on 8 of the 8 classes" in refused("evaluate run --data trained")
    write_birds("other/train", range(20, 24), seed=1)
    write_birds("other/test", (0, 24, 25), seed=1)
    Path("other/test/bird0").rename("other/test/Bird0")
    assert scored("evaluate run --data other") == {"bird24", "bird25"}


def replace_an_image(folder):
    """By one of the same size and date."""
    path, before = Path(folder, "3", "0.bmp"), Path(folder, "3", "0.bmp").stat()
    Image.new("L", (8, 8), 9).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_evaluate_refuses_changed_data_unless_it_is_named(moved, refused, scored):
    Path("moved").rename("data")
    replace_an_image("data")
    assert "has changed since training" in refused("evaluate run")
    assert scored("evaluate run --data data") == moved.test


@pytest.mark.parametrize(
    ("command", "more", "key"),
    [
        ("train {} --steps 1", "--steps 2", "steps"),
        ("compare {} --sweep inner-lr=0.1,0.2 --steps 1 --seeds 1", "--seeds 2", "seeds"),
        ("tune {} --steps 1 --trials 1", "--trials 2", "trials"),
    ],
)
def test_commands_go_on_with_moved_data_and_refuse_changed_data(command, more, key, run, refused):
    write_classes("data", range(6))
    command += f" --out out {QUICK} --episodes 2"
    run(command.format("data"))
    Path("data").rename("moved")
    assert run(command.format("moved"))[key] == 1
    assert run(f"{command} {more}".format("moved"))[key] == 2
    replace_an_image("moved")
    assert "other data" in refused(f"{command} {more}".format("moved"))


class Lines(fs.datasets.Tasks):
    split = "lines"

    def __init__(self, slope):
        self.slope = slope

    def draw(self, keys):
        x = prng.uniform(keys, 4, 2)
        return fs.Episodes(x[:, :2], self.slope * x[:, :2], x[:, 2:], self.slope * x[:, 2:])


class Scaled(fs.datasets.Tasks):
    def __init__(self, tasks, scale):
        self.tasks, self.scale, self.split, self.ways, self.origin = tasks, scale, tasks.split, tasks.ways, tasks.origin

    def draw(self, keys):
        drawn = self.tasks.draw(keys)
        return fs.Episodes(self.scale * drawn.support_x, drawn.support_y, self.scale * drawn.query_x, drawn.query_y)


def examples(change):
    x = torch.arange(48.0).view(24, 2) / 48
    x[23, 1] += change
    return x, torch.arange(24) % 6


def from_graph(change):
    graph = SimpleNamespace(x=examples(0)[0], y=examples(0)[1], edge_index=torch.tensor([[0], [1 + change]]))
    return fs.datasets.from_graph(graph).train


def from_images(change):
    images = [(Image.new("L", (2, 1), number + 50 * change * (number == 23)), number % 6) for number in range(24)]
    return fs.datasets.from_dataset(images, ways=2).train


SOURCES = {
    "arrays": lambda change: fs.datasets.from_arrays(*examples(change), ways=2).train,
    "labels": lambda change: fs.datasets.from_arrays(examples(0)[0], examples(0)[1].roll(change), ways=2).train,
    "groups": lambda change: fs.datasets.from_arrays(examples(0)[0], examples(change)[0], groups=examples(0)[1]).train,
    "dataset": lambda change: fs.datasets.from_dataset(list(zip(*examples(change), strict=True)), ways=2).train,
    "images": from_images,
    "graph": from_graph,
    "own tasks": lambda change: Lines(1 + change),
    "own tasks with an origin": lambda change: Scaled(from_images(0), 1 + change),
}


class Reader(torch.nn.Linear):
    def forward(self, x, graph=None):
        return super().forward(x.flatten(1) if graph is None else graph.features[x])


@pytest.mark.filterwarnings("ignore::flatshot.core.errors.NoImprovementWarning")
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_fit_goes_on_only_with_the_same_training_and_validation_data(source):
    def fit(steps, training, validation):
        reported, learner = [], fs.Learner(Reader(2, 2), "maml", engine=fs.Engine("plain"))
        plan = {"validation_episodes": 2, "checkpoints": "checkpoints", "report": lambda fit: reported.append(fit.step)}
        learner.fit(source(training), steps, validate=source(validation), **plan)
        return reported

    assert (fit(1, 0, 0), fit(2, 0, 0)) == ([1], [2])
    with pytest.raises(fs.FlatshotError, match="begun with other data"):
        fit(2, 1, 0)
    with pytest.raises(fs.FlatshotError, match="begun with other validation data"):
        fit(2, 0, 1)


def test_fit_goes_on_only_with_the_same_augmentation():
    def fit(steps, change):
        learner = fs.Learner(Reader(2, 2), "maml", engine=fs.Engine("plain"))
        return learner.fit(fs.datasets.Augmented(from_images(0), [change]), steps, checkpoints="checkpoints")

    assert (fit(1, "shift").steps_taken, fit(2, "shift").steps_taken) == (1, 2)
    with pytest.raises(fs.FlatshotError, match="augment = "):
        fit(2, "mirror")


def write_table(path, patients, seed=0):
    """Each patient's rows depend on their number and the seed alone."""
    rows = (
        f"{patient},{dose:.3f},{dose * patient + noise:.3f}\n"
        for patient in patients
        for dose, noise in np.random.default_rng([seed, patient]).normal(size=(6, 2))
    )
    Path(path).write_text("patient,dose,level\n" + "".join(rows))


@pytest.mark.parametrize("roles", ["--group patient --target level", "--target patient --ways 2"])
def test_a_table_is_known_by_its_rows(roles, run, refused, scored):
    command = f"train visits.csv {roles} --split-seed 7 --steps 1 --out run {QUICK.removeprefix('--ways 2')} --shots 2"
    write_table("visits.csv", range(15))
    result, test = run(command), scored("evaluate run")
    Path("visits.csv").rename("moved.csv")
    assert run(command.replace("visits", "moved"))["resumed_from"] == 1
    assert run("evaluate run --data moved.csv")["ci95"] == result["ci95"]

    write_table("visits.csv", range(15), seed=1)
    assert "other data" in refused(command)
    write_table("fewer.csv", [patient for patient in range(15) if str(patient) != min(test)])
    assert scored("evaluate run --data fewer.csv") == test - {min(test)}
    write_table("trained.csv", map(int, fs.load("run").trained_classes))
    assert "was trained on 10 of the 10" in refused("evaluate run --data trained.csv")
    write_table("other.csv", map(int, fs.load("run").trained_classes), seed=1)
    assert len(scored("evaluate run --data other.csv")) == 2


def test_a_benchmark_that_tests_on_another_ones_training_classes_is_refused(run, refused, monkeypatch):
    monkeypatch.setenv("FLATSHOT_DATA", ".")
    for name, splits in {
        "cifar-fs": {"train": range(64), "val": range(64, 80), "test": range(80, 100)},
        "fc100": {"test": range(20), "val": range(20, 40), "train": range(40, 100)},
    }.items():
        for split, numbers in splits.items():
            write_classes(f"{name}/{split}", numbers, images=2)
    command = f"train cifar-fs --queries 1 --steps 1 --out run {QUICK} --episodes 2"
    run(command)
    assert "'0' was trained on" in refused("evaluate run --data fc100 --queries 1")
    write_classes("cifar-fs/test", [80], seed=1, images=2)
    assert "other data" in refused(command)


def test_other_scans_are_read_in_the_range_of_the_runs_own(run):
    for folder, highest in {"bright": 4000, "dim": 1000}.items():
        for number, levels in enumerate(np.random.default_rng(0).integers(highest, size=(12, 8, 8), dtype="u2")):
            Path(folder, f"{folder}{number % 6}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(levels).save(Path(folder, f"{folder}{number % 6}", f"{number}.png"))
    run(f"train bright --steps 1 --out run {QUICK} --episodes 2")
    images = tasks_for(fs.load("run"), "test", "dim").sample(20).query_x
    assert images.mean() == pytest.approx(500 / 4095, abs=0.02)
