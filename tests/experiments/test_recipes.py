import pytest

import flatshot as fs
from flatshot.experiments.recipes import resolve
from flatshot.experiments.settings import gather
from flatshot.experiments.setup import make_method
from flatshot.methods.method import ROLES


def resolved(name, source, **asked):
    method = make_method(resolve(source, {"method": name, **asked}).settings)
    return method.inner_lr, method.inner_steps, method.clip


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (0.01, 3, 5.0)),
        ({"inner_steps": 2}, (0.01, 2, 5.0)),
        ({"test_steps": 9}, (0.01, 3, 5.0)),
        ({"inner_lr": 0.7, "clip": 1.0}, (0.7, 3, 1.0)),
        ({"inner_lr": fs.Method.inner_lr, "inner_steps": fs.Method.inner_steps, "clip": None}, (0.1, 5, None)),
    ],
)
def test_a_registered_method_keeps_its_own_settings_and_gets_the_data_sets_for_the_rest(settings, expected):
    fs.methods.register("mine", "A user's own", **settings)
    try:
        assert resolved("mine", __file__, group="patient") == expected
    finally:
        del fs.methods.METHODS["mine"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("maml", (0.3, 5)), ("meta-sgd", (0.1, 1)), ("reptile", (0.001, 5)), ("boil", (0.5, 1)), ("g-meta", (0.1, 20))],
)
def test_the_built_in_methods_inner_loops_on_a_graph(name, expected):
    assert resolved(name, "cora")[:2] == expected


@pytest.mark.parametrize(
    ("name", "replaced", "dropped", "kept"),
    [
        ("imaml", {"solver": "unrolled"}, "proximal", {"inner_lr": 0.03}),
        ("cavia", {"adapts": "head"}, "context_size", {"inner_lr": 50.0}),
        ("matchingnet", {"head": "prototypes"}, "temperature", {"width": 32}),
    ],
)
def test_a_replaced_part_takes_its_defaults_with_it(name, replaced, dropped, kept):
    assert dropped in resolve("digits", {"method": name}).settings
    settings = resolve("digits", {"method": name} | replaced).settings
    assert dropped not in settings and kept.items() <= settings.items()
    assert make_method(settings).name == name


@pytest.mark.parametrize("named", [{}, {"method": "maml"}])
@pytest.mark.parametrize("role", ["inner", "outer", "solver", "rates", "adapts", "head", "inner_loss"])
def test_a_setting_takes_every_parts_name(role, named, forget_parts):
    family = ROLES[role]

    class Mine(family): ...

    for kind in family.kinds:
        assert make_method(resolve("digits", gather(named | {role: kind})).settings).parts[role].kind == kind


def test_a_head_with_no_inner_loop_brings_its_own_method():
    names = [resolve("digits", {"head": head}).method for head in ("ridge", "matching", "class-means")]
    assert names == ["r2d2", "matchingnet", "dgs-maml"]


def test_a_head_with_no_inner_loop_gets_none_of_a_recipes_inner_settings():
    for asked in ({"method": "r2d2"}, {"head": "ridge"}):
        settings = resolve(__file__, asked | {"group": "patient"}).settings
        assert settings["method"] == "r2d2" and not {"clip", "inner_lr"} & set(settings)
