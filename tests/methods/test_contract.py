"""Every method, on every kind of module, against the plain loop in `reference`."""

import ast
import inspect
import logging
import sys

import pytest
import torch
import torch.nn.functional as F
from reference import Recipe, Reference, norm_of, split
from zoo import MODULES, WITH_BATCH_NORM, assert_close, gradients_by_name, make

import flatshot as fs

# A method's name with flatshot's settings, and what the reference is told.
CASES = {
    "maml": ({}, Recipe()),
    "fomaml": ({}, Recipe(first_order=True)),
    "sharp-maml-low": ({}, Recipe(inner="sam")),
    "sharp-maml-up": ({}, Recipe(outer="sam")),
    "sharp-maml": ({}, Recipe(inner="sam", outer="sam")),
    "dgs-maml": ({}, Recipe(inner="sagm", outer="sagm")),
    "cml": ({}, Recipe(gamma=1.0)),
    "dgs-maml +cml": ({"co_learner": 0.5}, Recipe(inner="sagm", outer="sagm", gamma=0.5)),
    "dgs-cml": ({}, Recipe(inner="sagm", outer="sagm", gamma=1.0)),
    "cl": ({}, Recipe(gamma=1.0, co_mode="adapts")),
    "cml-noise": ({}, Recipe(gamma=1.0, co_mode="noise")),
    "anil": ({}, Recipe(adapts="head")),
    "boil": ({"inner_lr": 0.1}, Recipe(adapts="body")),
    "meta-sgd": ({}, Recipe(rates="per-weight")),
    "maml++": ({}, Recipe(rates="per-step", plus_plus=True)),
    "cavia": ({}, Recipe(adapts="context", rate=1.0)),
    "reptile": ({"minibatch": 4}, Recipe(solver="reptile", rate=0.001)),
    "imaml": ({"cg_steps": 2}, Recipe(solver="implicit")),
    "protonet": ({"inner_steps": 0}, Recipe(head="prototypes", steps=0)),
    "matchingnet": ({"inner_steps": 0}, Recipe(head="matching", steps=0)),
    "matchingnet +cooled": ({"inner_steps": 0, "temperature": 0.1}, Recipe(head="matching", steps=0, temperature=0.1)),
    "proto-maml": ({}, Recipe(head="class-means")),
    "r2d2": ({"inner_steps": 0}, Recipe(head="ridge", steps=0)),
    "r2d2 +dgs": ({"inner_steps": 0, "outer": "sagm"}, Recipe(head="ridge", steps=0, outer="sagm")),
    "meta-curvature": ({}, Recipe(rates="curvature")),
    "alfa": ({}, Recipe(rates="alfa")),
    "metal": ({}, Recipe(inner_loss="metal")),
    "maml +asam +gsam": ({"inner": "asam", "outer": "gsam"}, Recipe(inner="asam", outer="gsam")),
    "maml +gsam +asam": ({"inner": "gsam", "outer": "asam"}, Recipe(inner="gsam", outer="asam")),
    "sharp-maml +clip +no-norm": (
        {"clip": 0.3, "adapts": "no-norm"},
        Recipe(inner="sam", outer="sam", clip=0.3, adapts="no-norm"),
    ),
}
DGS_AND_CML = {"inner": "sagm", "outer": "sagm", "co_learner": 0.5}
BASES = "boil", "anil", "meta-sgd", "maml++", "cavia", "imaml", "proto-maml", "fomaml"
for base in (*BASES, "meta-curvature", "alfa", "metal"):
    settings, recipe = CASES[base]
    combined = Recipe(**vars(recipe) | {"inner": "sagm", "outer": "sagm", "gamma": 0.5})
    CASES[f"{base} +dgs +cml"] = (settings | DGS_AND_CML, combined)

PAPERS = list(CASES)[:8]
OTHERS = list(CASES)[8:]
SINGLE = [case for case in OTHERS if "+dgs" not in case]


def reference_for(learner, model, *arguments, **options):
    """What a part learns is first moved from its start, where most are MAML and would hide a mistake."""
    tensors = {name: tensor for name, tensor in learner.meta_model.named_parameters() if tensor.requires_grad}
    for name, tensor in tensors.items():
        if name.startswith("parts."):
            tensor.data += 0.1 * torch.randn_like(tensor)
    return Reference(model, tensors, *arguments, **options)


def check(case, module, *, norm="support", **engine):
    settings, recipe = CASES[case]
    model, episodes = make(module)
    method = fs.method(case.split()[0], **{"inner_steps": 2} | settings)
    learner = fs.Learner(model, method, norm=norm, engine=fs.Engine(**engine))
    reference = reference_for(learner, model, recipe, norm)
    learner.backward(episodes)
    ours = gradients_by_name(learner)
    if recipe.co_mode == "noise":
        check_noise(ours, reference, episodes)
    else:
        assert_close(ours, reference.outer_direction(episodes))
    assert norm_of(ours.values()) > 1e-4
    return learner, reference, episodes


def check_noise(ours, reference, episodes):
    own, co = (reference.mean_gradient(reference.theta, split(episodes), *weights) for weights in ((1, 0), (0, 1)))
    in_model = [name for name in ours if name.startswith("model.")]
    noise = {name: ours[name] - own[name] for name in in_model}
    assert_close(norm_of(noise.values()), norm_of(co[name] for name in in_model))
    assert norm_of(noise[name] - co[name] for name in in_model) > norm_of(noise.values()) / 2
    for name in ours.keys() - in_model:
        assert_close(ours[name], co[name])


def test_every_named_method_has_a_case():
    in_test_graph_methods = {"g-meta", "amm-gnn"}
    assert set(fs.methods.METHODS) - in_test_graph_methods <= set(CASES)


def test_the_reference_imports_nothing_of_the_product():
    nodes = list(ast.walk(ast.parse(inspect.getsource(inspect.getmodule(Reference)))))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"torch"}


@pytest.mark.parametrize("module", MODULES)
def test_the_papers_methods_on_the_default_path(module, subtests):
    for case in PAPERS:
        with subtests.test(case):
            check(case, module)


@pytest.mark.parametrize("module", MODULES)
def test_the_other_methods_on_the_plain_path(module, subtests):
    for case in ["dgs-maml +cml", *SINGLE]:
        with subtests.test(case):
            check(case, module, path="plain")


@pytest.mark.parametrize("case", [case for case in OTHERS if f"{case} +dgs +cml" not in CASES])
def test_the_other_methods_on_the_default_path(case):
    """Tracing is slow, so a method that is here with gradient matching and a co-learner is not also here without."""
    check(case, "conv-blocks")


@pytest.mark.parametrize("module", MODULES)
def test_the_papers_methods_in_machine_code(module, caplog):
    with caplog.at_level(logging.DEBUG, "flatshot"):
        check("dgs-maml +cml", module, path="compiled")
    # A step is compiled whole only if its programs leave nothing to PyTorch.
    assert "could not compile" not in caplog.text.replace("could not compile the step", "")


@pytest.mark.parametrize("case", ["maml++", "reptile", "imaml", "proto-maml", "r2d2", "metal"])
def test_other_methods_in_machine_code(case):
    check(case, "batch-norm", path="compiled")


@pytest.mark.parametrize("norm", ["transductive", "running"])
@pytest.mark.parametrize("module", WITH_BATCH_NORM)
def test_the_other_norms(module, norm):
    check("dgs-maml +cml", module, norm=norm)


@pytest.mark.parametrize("chunk", [1, 2])
@pytest.mark.parametrize("module", ["conv-blocks", "dropout", "unbatchable"])
def test_chunks_on_threads(module, chunk, two_threads):
    check("dgs-maml +cml", module, chunk=chunk)


@pytest.mark.parametrize("case", [case for case in CASES if "reptile" not in case and "noise" not in case])
def test_predictions(case):
    learner, reference, episodes = check(case, "batch-norm", path="plain")
    outputs, co_outputs = reference.predictions(episodes)
    assert_close(learner(episodes), outputs)
    if co_outputs is not None:
        assert_close(learner(episodes, predict_with="co-learner"), co_outputs)


@pytest.mark.parametrize("loss", [F.mse_loss, lambda outputs, y: (outputs - y).cosh().log().mean()])
@pytest.mark.parametrize("case", ["dgs-maml +cml", "metal"])
def test_regression_with_the_users_loss(case, loss):
    model, episodes = make("batch-norm")
    targets = [torch.randn(*y.shape, 3, dtype=torch.float64) for y in (episodes.support_y, episodes.query_y)]
    episodes = fs.Episodes(episodes.support_x, targets[0], episodes.query_x, targets[1])
    settings, recipe = CASES[case]
    learner = fs.Learner(model, fs.method(case.split()[0], inner_steps=2, **settings), loss=loss)
    expected = reference_for(learner, model, recipe, loss=loss).outer_direction(episodes)
    learner.backward(episodes)
    assert_close(gradients_by_name(learner), expected)
