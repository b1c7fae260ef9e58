"""Machine code for the CPU, an operator at a time, against PyTorch in float64."""

import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from flatshot.core import prng
from flatshot.engine.kernels import first_block
from flatshot.engine.kernels.convolution import Geometry, derivative
from flatshot.engine.native import lowering, machine, program, steps, winograd
from flatshot.engine.tracing import fx

TASKS = 2
FIRST = {plain.__name__: operator for plain, operator in first_block.OPERATORS.items()}


@pytest.fixture(autouse=True)
def _on_a_new_machine(tmp_path, monkeypatch):
    """Where memory starts as NaN, so that a kernel which reads what it never wrote is seen."""
    monkeypatch.setenv("FLATSHOT_CACHE", str(tmp_path))
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=[(16, 16), (32, 16), (64, 32)], ids=["sse", "avx2", "avx512"])
def registers(request, monkeypatch):
    """The kernels take the shapes that they would with these, and LLVM fits them to this processor's."""
    processor = machine.processor()._replace(register_bytes=request.param[0], registers=request.param[1])
    monkeypatch.setattr(machine, "processor", lambda: processor)


def results_of(function, *arguments):
    results = function(*arguments)
    return [results] if isinstance(results, torch.Tensor) else list(results)


def compiled(function, *arguments):
    graph = fx.trace(lambda *given: results_of(function, *given), [each[0] for each in arguments])
    return program.compile(graph, len(arguments))


def check(function, *shapes, dtype=torch.float32, in_pytorch=False, tolerance=3e-6):
    arguments = [torch.randn(TASKS, *each, dtype=dtype) if isinstance(each, tuple) else each for each in shapes]
    run = compiled(function, *arguments)
    assert bool(run.calls_of_pytorch) == in_pytorch
    exact = [each.double() if each.is_floating_point() else each for each in arguments]
    expected = fx.looped(lambda *given: results_of(function, *given), len(exact))(*exact)
    results = run(*arguments)
    if not in_pytorch:
        require_same_bits_from_a_crew(function, arguments, results)
    for ours, theirs in zip(results, expected, strict=True):
        scale = (1e-12 if dtype == torch.float64 else tolerance) * max(
            1, theirs.double().nan_to_num(0, 0, 0).abs().max()
        )
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=scale, equal_nan=True)


def require_same_bits_from_a_crew(function, arguments, results):
    """Three threads share every kernel that allows it, on the last task."""
    with mock.patch.object(steps, "_WORK_WORTH_SHARING", 1), mock.patch.object(machine, "threads", lambda: 3):
        shared = compiled(function, *arguments)(*(each[-1:] for each in arguments))
    torch.testing.assert_close(shared, [each[-1:] for each in results], rtol=0, atol=0, equal_nan=True)


def with_two_derivatives(function):
    def run(x, *others):
        with torch.enable_grad():
            value = function(x := x.detach().requires_grad_(), *others)
            (first,) = torch.autograd.grad(value.sin().sum(), x, create_graph=True)
            return value.detach(), first.detach(), *torch.autograd.grad(first.square().sum(), x)

    return run


def labels(count, *shape):
    return torch.randint(count, (TASKS, *shape))


LAYERS = {
    "activations": lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") + F.silu(x) + F.elu(x) + F.leaky_relu(x),
    "gates": lambda x: (
        x.sigmoid() * x.tanh() + F.softplus(x) + F.relu6(4 * x) / 4 + x.clamp(-0.5, 0.5) + x.copysign(-x)
    ),
    "sizes": lambda x: x.abs() + x.floor() + x.cosh() + x.var(0),
    "powers": lambda x: sum((1 + x * x) ** power for power in (-2, -1.5, -1, -0.5, 0.3, 0.5, 1)) + x**3 / 9 + x**4 / 99,
    "softmax": lambda x: x.softmax(-1) + x.log_softmax(0) + x.logsumexp((0, 2), keepdim=True),
    "layer norm": lambda x: F.layer_norm(x, x.shape[1:]) + F.normalize(x, dim=0) + x.std(-1, keepdim=True),
    "extremes": lambda x: x.amax(1) - x.amin(1) + torch.maximum(x[:, 0], x[:, 1]) + x.mean() - x.sum(1) / 5,
    "views": lambda x: torch.cat([x.transpose(0, 2).reshape(3, -1), x[:, 1:, ::2].flatten(1), x[:, -1]], 1),
    "stacks": lambda x: F.pad(torch.stack(x.unbind(1)[::-1], -1), (2, -1, 0, 3), value=0.5).permute(2, 0, 1),
    "attention": lambda x: (x @ x.mT / 20).masked_fill(torch.arange(5) > 3, -math.inf).softmax(-1) @ x,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_two_derivatives(name, dtype):
    layer, x = with_two_derivatives(LAYERS[name]), torch.randn(TASKS, 3, 5, 21, dtype=dtype)
    check(layer, x, dtype=dtype, tolerance=1e-4, in_pytorch=name in ("views",))


def test_losses_with_labels():
    def losses(x, y):
        return F.cross_entropy(x, y, ignore_index=2, label_smoothing=0.1) + F.smooth_l1_loss(x[:, 0], y.to(x.dtype))

    check(with_two_derivatives(losses), (9, 5), labels(5, 9), tolerance=1e-5)


def test_rows_are_looked_up():
    check(lambda x, y: (F.embedding(y, x), x[y - 3], x.gather(0, y)), (7, 19), labels(7, 4, 3))


def test_the_random_generator_gives_the_same_bits():
    keys = torch.tensor([prng.root("a"), -1])
    assert torch.equal(compiled(lambda key: prng.uniform(key, 6, 7), keys)(keys)[0], prng.uniform(keys, 6, 7))


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.erf, torch.sigmoid, torch.relu, torch.sign])
def test_elementary_functions_hold_at_every_size(function):
    sizes = torch.cat([torch.logspace(-30, 2.1, 4000), torch.linspace(0, 12, 4000), torch.tensor([math.inf, math.nan])])
    x = torch.stack([sizes, -sizes])
    expected = function(x.double()).float()
    torch.testing.assert_close(compiled(function, x)(x)[0], expected, rtol=1.5e-6, atol=1e-38, equal_nan=True)


def test_nan_is_never_lost():
    x = torch.randn(TASKS, 1, 3, 4, 4)
    x[0, 0, 1, 2, 1] = x[1, 0, 0, 0, 0] = math.nan
    check(lambda x: (*F.max_pool2d(x, 2, return_indices=True), x.amax(3), x.clamp(0, 1), x.minimum(x * 0)), x)


def test_a_long_sum_stays_accurate():
    check(lambda x: (x.sum(), x.permute(0, 3, 1, 2).sum((0, 2, 3))), 1 + torch.rand(TASKS, 25, 42, 42, 8))


@pytest.mark.parametrize("seed", range(3))
def test_matrix_products_of_any_shape_and_layout(seed, registers):
    pick = random.Random(seed).choice
    for _ in range(4):
        rows, terms, columns = (pick([1, 2, 5, 13, 24, 37, 190, 260]) for _ in range(3))

        def products(a, a_turned, b, b_turned):
            return [first @ second for first in (a, a_turned.T) for second in (b, b_turned.T)]

        check(products, (rows, terms), (terms, rows), (terms, columns), (columns, terms))


def all_three(geometry):
    def kernels(x, w, y):
        return [derivative(geometry, wanted, x, w, y) for wanted in range(3)]

    output = geometry.input_shape[0], geometry.weight_shape[0], *geometry.output_size
    return kernels, geometry.input_shape, geometry.weight_shape, output


@pytest.mark.parametrize("seed", range(8))
def test_direct_convolutions_of_any_shape(seed):
    pick = random.Random(seed).choice
    channels, window = pick([1, 3, 10]), (pick([1, 2, 3, 5]), pick([1, 2, 3]))
    stride, padding = [pick([1, 2, 3]), pick([1, 2])], [pick([0, 1, 2]), pick([0, 1])]
    shapes = (pick([1, 3]), channels, pick([5, 8]), pick([3, 11])), (pick([1, 6, 33]), channels, *window)
    check(*all_three(Geometry(*shapes, stride, padding, [1, 1], 1)))


@pytest.mark.parametrize(
    ("side", "size", "padding"), [(2, (5, 2), [1, 1]), (3, (3, 7), [0, 2]), (4, (14, 9), [1, 1]), (4, (6, 5), [3, 0])]
)
def test_winograds_convolution(side, size, padding, registers, monkeypatch):
    monkeypatch.setattr(winograd, "best_side", lambda *_: side)
    check(*all_three(Geometry((7, 20, *size), (9, 20, 3, 3), [1, 1], padding, [1, 1], 1)))


@pytest.mark.parametrize("window", [2, 3])
def test_a_weight_gradient_that_is_summed_in_parts(window):
    check(*all_three(Geometry((13, 16, 39, 40), (16, 16, window, window), [1, 1], [1, 1], [1, 1], 1)))


def test_winograds_convolution_is_exact_in_float64():
    assert winograd.best_side((5, 8, 8, 16), 16)
    check(*all_three(Geometry((5, 16, 8, 8), (16, 16, 3, 3), [1, 1], [1, 1], [1, 1], 1)), dtype=torch.float64)


@pytest.mark.parametrize(("channels", "window", "padding"), [(1, [3, 3], [1, 1]), (3, [2, 3], [0, 2])])
def test_the_first_block(channels, window, padding, registers):
    def block(x, w, centres):
        pooled, choices = FIRST["convolve_and_pool"](x, w, padding, 1)
        chosen = FIRST["convolve_chosen"](x, w * w, choices, padding, 1)
        gradient = FIRST["correlate_chosen"](x, chosen, choices, window, padding, 1)
        return pooled, choices, chosen, gradient, *FIRST["patch_products"](x, centres, window, padding, 1)

    check(block, (3, channels, 8, 7), (21, channels, *window), (channels,))


@pytest.mark.parametrize("window", [2, 3, (1, 2)])
def test_pooling_leaves_out_a_last_row(window):
    check(with_two_derivatives(lambda x: F.max_pool2d(x, window) * F.avg_pool2d(x, window)), (2, 11, 7, 5))


def test_what_has_no_kernel_runs_in_pytorch_between_those_that_have():
    def mixed(x, y):
        values, places = (2 * x).T.sort(dim=0)
        return values.cumsum(1) + 1, places, F.max_pool2d(x[None, None].exp(), 3, 2, 1), y.to(torch.uint8).float() + 1

    check(mixed, (6, 9), labels(300, 5), in_pytorch=True)


def test_a_graph_that_reads_storage_is_refused():
    with pytest.raises(lowering.Unsupported):
        compiled(lambda x: x.as_strided((2, 2), (1, 1)) + 1, torch.randn(TASKS, 3, 3))


@pytest.mark.parametrize("label", [-1, 5, 2**40])
def test_an_index_out_of_range_is_an_error(label):
    x, y = torch.randn(TASKS, 4, 5), labels(5, 4)
    run = compiled(F.cross_entropy, x, y)
    with pytest.raises(IndexError, match="out of range"):
        run(x, y.index_fill(1, torch.tensor(3), label))
    torch.testing.assert_close(run(x, y)[0], torch.vmap(F.cross_entropy)(x, y))


def test_arguments_may_have_any_strides_but_no_other_shape():
    x = torch.randn(6, 4, 3)
    run = compiled(lambda x: x + 1, x)
    for given in (x[1::2], x[:1].expand(5, -1, -1), torch.randn(3, 4, 2).permute(2, 1, 0)):
        assert torch.equal(run(given)[0], given + 1)
    for wrong in (x[:, :2], x.double()):
        with pytest.raises(RuntimeError, match="not like the one"):
            run(wrong)


def test_a_second_stage_can_run_twice_on_what_the_first_kept():
    def function(w, late, x):
        hidden = (x @ (w @ w.T)).tanh()
        return hidden.sum(0), (hidden * late).cumsum(0), hidden @ hidden + w @ w.T

    arguments = w, _, x = torch.randn(TASKS, 5, 3), *torch.randn(2, TASKS, 5, 5)
    stages = program.compile_in_stages(fx.trace(function, [each[0] for each in arguments]), 3, late=1)
    early, kept = stages.first(w, None, x)
    for late in (arguments[1], -2 * arguments[1]):
        expected = torch.vmap(function)(w, late, x)
        torch.testing.assert_close([early, *stages.second(w, late, x, kept)], list(expected), rtol=1e-4, atol=1e-4)


def test_machine_code_is_kept_on_disk_and_a_file_that_is_damaged_or_anothers_is_not_run(tmp_path, monkeypatch):
    x, made, make = torch.randn(TASKS, 5), [], machine.machine_code
    monkeypatch.setattr(machine, "machine_code", lambda *given: made.append(1) or make(*given))
    for _ in range(2):
        compiled(torch.neg, x)
    assert len(made) == 1
    (file,) = (tmp_path / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-40])
    assert torch.equal(compiled(torch.neg, x)(x)[0], -x) and len(made) == 2
    file.chmod(0o664)
    compiled(torch.neg, x)
    monkeypatch.setattr("os.getuid", lambda: file.stat().st_uid + 1)
    compiled(torch.neg, x)
    assert len(made) == 4


@pytest.mark.parametrize(
    "target",
    [
        machine.Processor("x86_64-unknown-linux-gnu", "znver4", "", 64, 32),
        machine.Processor("arm64-apple-darwin", "apple-m1", "", 16, 32),
    ],
    ids=lambda target: target.name,
)
def test_the_kernels_compile_for_other_processors(target, monkeypatch):
    machine._llvm().initialize_all_targets()
    machine._llvm().initialize_all_asmprinters()
    sizes, host, make = [], machine.processor(), machine.machine_code
    monkeypatch.setattr(machine, "processor", lambda: host._replace(register_bytes=target[3], registers=target[4]))
    monkeypatch.setattr(
        machine, "machine_code", lambda source, own: sizes.append(len(make(source, target))) or make(source, own)
    )
    kernels, *shapes = all_three(Geometry((5, 16, 8, 8), (16, 16, 3, 3), [1, 1], [1, 1], [1, 1], 1))
    check(lambda *given: [each.softmax(1) for each in kernels(*given)], *shapes, tolerance=1e-4)
    assert sizes[0] > 1000
