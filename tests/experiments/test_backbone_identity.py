"""Work goes on with the same backbone wherever it lies, and with no other."""

import json
from pathlib import Path

import pytest
from tiny_backbones import save, save_sentence_model

from flatshot import FlatshotError
from flatshot.backbones import Backbone

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder", "pictures")
QUICK = "--ways 2 --episodes 4 --validation-episodes 2 --meta-batch 1 --path plain --out out"


@pytest.mark.parametrize(
    ("command", "more", "key"),
    [
        ("train pictures --steps 1", "--steps", "steps"),
        ("train pictures --steps 1 --backbone-blocks 1", "--steps", "steps"),
        ("compare pictures --sweep outer-lr=0.1,0.2 --steps 1 --seeds 1", "--seeds", "seeds"),
        ("tune pictures --steps 1 --trials 1", "--trials", "trials"),
    ],
)
def test_commands_go_on_with_a_moved_backbone_and_refuse_another(command, more, key, run, refused, capsys, monkeypatch):
    monkeypatch.setattr("flatshot.experiments.comparison._cost_of_a_step", lambda _: {"ms_per_step": 1, "peak_mib": 1})
    save("vit")
    run(f"{command} {QUICK} --backbone vit")
    Path("vit").rename("moved")
    assert run(f"{command} {QUICK} --backbone moved")[key] == 1
    assert run(f"{command} {QUICK} --backbone moved {more} 2")[key] == 2
    save("vit")
    capsys.readouterr()
    for count in (2, 3):
        assert "changed" in refused(f"{command} {QUICK} --backbone vit {more} {count}")


def test_a_moved_backbone_is_found_when_another_has_taken_its_place(run, monkeypatch):
    save("vit")
    result = run(f"train pictures --steps 1 {QUICK} --backbone vit --backbone-blocks 1")
    Path("vit").rename("moved")
    save("vit")
    monkeypatch.setenv("FLATSHOT_BACKBONE", "moved")
    assert run("evaluate out")["accuracy"] == result["accuracy"]


@pytest.fixture
def snapshot(monkeypatch):
    """Where an offline hub cache keeps the files of `maker/model`."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model, commit = Path("hub/models--maker--model"), "a" * 40
    (model / "refs").mkdir(parents=True)
    (model / "refs/main").write_text(commit)
    return model / "snapshots" / commit


def test_offline_a_sentence_model_is_not_mistaken_for_a_plain_one(snapshot):
    save_sentence_model(snapshot, "cls")
    assert Backbone("maker/model").record.pooling == "sentence-transformers"
    (snapshot / "modules.json").unlink()
    with pytest.raises(FlatshotError, match="does not show whether"):
        Backbone("maker/model")


def test_offline_a_plain_model_that_was_downloaded_whole_is_read(snapshot):
    save("bert", snapshot)
    files = {path.name: {"size": path.stat().st_size, "blob_id": "b" * 40} for path in snapshot.iterdir()}
    (trees := snapshot.parents[1] / "trees").mkdir()
    (trees / f"{snapshot.name}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    assert Backbone("maker/model").record.pooling == "mean"
