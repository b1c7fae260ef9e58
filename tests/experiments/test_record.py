"""What the record recipe is made of: augmentation, pre-training, weight averaging, and the defaults that join them."""

import copy
from pathlib import Path

import pytest
import torch
from zoo import assert_close

import flatshot as fs
from flatshot.datasets import Augmented
from flatshot.experiments.recipes import resolve
from flatshot.storage import checkpoints

QUICK = "--episodes 4 --validation-episodes 2 --width 4 --path plain"
pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")


def tasks_of(image):
    """Every example is `image`, which `from_arrays` would take for copies."""
    members = dict.fromkeys("ab", torch.zeros(10, dtype=torch.int64))
    return fs.datasets.ClassTasks(image[None], members, split="train", ways=2, shots=1, queries=9)


def small_learner(**options):
    model = fs.models.build(fs.models.Blueprint("conv4", {"channels": 1, "size": (8, 16), "width": 16}))
    return fs.Learner(model, "protonet", engine=fs.Engine("plain"), **options)


def test_an_augmented_episode_depends_only_on_its_number():
    plain = fs.datasets.load("digits").train
    tasks = Augmented(plain, ["shift", "warp", "mirror", "colour"])
    together, alone = tasks.sample(3), tasks.sample(1, first=2)
    assert torch.equal(together.query_x[2:], alone.query_x) and torch.equal(together.support_x[2:], alone.support_x)
    assert torch.equal(together.query_y, plain.sample(3).query_y)
    assert not torch.equal(together.query_x, plain.sample(3).query_x)
    assert torch.equal(Augmented(plain, []).sample(3).query_x, plain.sample(3).query_x)


def test_mirror_swaps_left_and_right_half_the_time():
    image = torch.rand(3, 6, 10)
    seen = Augmented(tasks_of(image), ["mirror"]).sample(30).query_x.flatten(0, 1)
    same, mirrored = ((seen == each).flatten(1).all(1) for each in (image, image.flip(2)))
    assert (same | mirrored).all() and 0.4 < mirrored.float().mean() < 0.6


def test_shift_moves_whole_pixels_by_up_to_a_tenth_of_each_side():
    image = torch.zeros(1, 21, 41)
    image[0, 10, 20] = 1
    seen = Augmented(tasks_of(image), ["shift"]).sample(30).query_x.flatten(0, 2)
    assert (seen.sum((1, 2)) == 1).all()
    _, rows, columns = seen.nonzero().T
    assert (set(rows.tolist()), set(columns.tolist())) == (set(range(8, 13)), set(range(16, 25)))


def test_warp_keeps_the_centre_and_moves_a_corner_a_little():
    image = torch.zeros(2, 41, 81)
    image[0, 19:22, 39:42], image[1, 9:12, 29:32] = 1, 1
    seen = Augmented(tasks_of(image[[0, 1, 1]]), ["warp"]).sample(10).query_x.flatten(0, 1)
    places = torch.stack(torch.meshgrid(torch.arange(41.0), torch.arange(81.0), indexing="ij"))
    centres = torch.einsum("nchw,dhw->ncd", seen, places) / seen.sum((2, 3))[..., None]
    assert (centres[:, 0] - torch.tensor([20, 40])).abs().max() < 0.01
    assert 2 < (centres[:, 1] - torch.tensor([10, 30])).norm(dim=1).max() < 8


def test_colour_stays_in_range_and_moves_nothing():
    image = torch.rand(1, 6, 6) / 2 + 0.2
    seen = Augmented(tasks_of(image), ["colour"]).sample(5).query_x.flatten(0, 1).flatten(1)
    assert (seen.argmax(1) == image.argmax()).all() and seen.mean(1).std() > 0.03
    assert seen.min() >= 0 and seen.max() <= 1


def test_pretraining_improves_the_body_and_leaves_the_head():
    data, learner = fs.datasets.load("digits"), small_learner()
    head, before = copy.deepcopy(learner.model.head), learner.evaluate(data.val, 50).accuracy
    fs.pretrain(learner, data.train, 100)
    assert learner.evaluate(data.val, 50).accuracy > before + 0.2
    assert torch.equal(learner.model.head.weight, head.weight)
    assert learner.trained_classes == sorted(data.train.classes) and learner.steps_taken == 0


def test_pretraining_draws_every_training_example_under_its_own_class_and_no_other():
    labels = torch.arange(12).repeat_interleave(torch.arange(12) + 2)
    tasks = fs.datasets.from_arrays(torch.rand(len(labels), 3), labels, ways=2, queries=1).train
    classes, examples = (each.flatten() for each in tasks.choose_from_all(tasks.keys(50), 100))
    for number, name in enumerate(tasks.classes):
        assert set(examples[classes == number].tolist()) == set(tasks.members(name).tolist())


def test_averaged_weights_are_the_mean_and_then_a_moving_one_and_do_not_steer_training():
    data, paths = fs.datasets.load("digits"), []
    for average in (None, 3):
        learner, path = small_learner(outer_lr=0.01).double(), []
        paths.append(path)

        def note(_, learner=learner, path=path):
            path.append(learner.model.block2.conv.weight.detach().clone())

        learner.fit(data.train, 4, average=average, validate_every=2, report=note)
    assert all(map(torch.equal, *paths))
    assert_close(learner.model.block2.conv.weight, 2 / 3 * sum(path[:3]) / 3 + path[3] / 3)


def test_with_no_method_named_images_get_the_record_recipe_and_a_named_one_gets_none_of_it(run):
    record = resolve("cifar-fs", {})
    assert record.pretrain_steps and record.augment != ["none"] and record.radius
    assert resolve("cifar-fs", {"steps": record.steps // 2}).pretrain_steps == record.pretrain_steps // 2
    for name in fs.methods.METHODS:
        named = resolve("cifar-fs", {"method": name})
        assert not named.settings.keys() & {"pretrain_steps", "augment", "radius", "average", "train_ways"}
    assert run(f"train digits --delta 0.1 --steps 2 --out run {QUICK}")["method"] == "dgs-maml"


def test_users_own_images_are_never_mirrored_or_recoloured_unasked(pictures):
    config = fs.configure("pictures", ways=2, queries=2).config
    assert not {"mirror", "colour"} & set(config.augment)


def test_the_recipe_serves_another_model_without_the_part_that_is_conv4s(run):
    assert run(f"train digits --model resnet12 --steps 1 --out run {QUICK}")["method"] == "protonet"


@pytest.mark.parametrize("stop_at", [3, 8])
def test_a_run_stopped_in_or_after_pretraining_ends_with_the_same_bytes(stop_at, run, monkeypatch):
    command = f"train digits --pretrain-steps 6 --steps 4 --augment shift,warp --average 2 {QUICK}"
    run(f"{command} --out whole")
    keep, calls = checkpoints.Checkpoints.keep, iter(range(1, 100))

    def keep_then_stop(self, step, state, now=False):
        keep(self, step, state, now=True)
        if next(calls) == stop_at:
            raise RuntimeError("stop")

    monkeypatch.setattr(checkpoints.Checkpoints, "keep", keep_then_stop)
    with pytest.raises(RuntimeError, match="stop"):
        run(f"{command} --out stopped")
    run(f"{command} --out stopped")
    assert next(calls) == 11
    assert Path("stopped/weights.safetensors").read_bytes() == Path("whole/weights.safetensors").read_bytes()


def test_extending_a_record_run_does_not_pretrain_again(run, refused):
    run(f"train digits --steps 4 --out run {QUICK}")
    assert run(f"train digits --steps 8 --out run {QUICK}")["resumed_from"] == 4
    assert "was begun with method" in refused(f"train digits --method maml --steps 8 --out run {QUICK}")
    run(f"train digits --method maml --steps 2 --out named {QUICK}")
    assert "was begun with method = maml" in refused(f"train digits --steps 2 --out named {QUICK}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("digits --augment miror", "did you mean 'mirror'"),
        ("sinusoid --augment shift", "changes images"),
        ("sinusoid --pretrain-steps 5", "tasks that are classes"),
        ("digits --pretrain-steps -1", "pretrain_steps must be"),
        ("digits --average 0", "average must be"),
        ("digits --radius -1", "radius must be"),
        ("digits --model resnet12 --radius 2", "a setting of conv4"),
        ("digits --method maml --train-ways 9", "fixed outputs"),
        ("digits --method protonet --train-ways 99", "99 ways need 99 classes"),
    ],
)
def test_bad_settings_are_refused(options, message, refused):
    assert message in refused(f"train {options} --out run")
    assert not Path("run").exists()


def test_pretrainings_checkpoints_are_none_to_extend_a_run_from(run, refused):
    run(f"train digits --steps 2 --out run {QUICK}")
    for checkpoint in Path("run/checkpoints").glob("step-*"):
        checkpoint.unlink()
    assert "no checkpoint left" in refused(f"train digits --steps 4 --out run {QUICK}")
