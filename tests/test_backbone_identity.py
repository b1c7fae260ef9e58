"""Work goes on with the same backbone wherever it lies, and with no other."""

from pathlib import Path

import pytest
from tiny_backbones import save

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
    monkeypatch.setattr("flatshot.experiments.compare._cost_of_a_step", lambda _: {"ms_per_step": 1, "peak_mib": 1})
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
