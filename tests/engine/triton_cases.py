"""Run in a process of its own, since Triton decides on import whether to interpret. Prints JSON."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import torch

import flatshot as fs
from flatshot.engine.autotuning import chooser
from flatshot.engine.examination import examine_convolution, examine_first_block
from flatshot.engine.kernels.convolution import Geometry
from flatshot.engine.runtime.precision import arithmetic
from flatshot.models.convolutional import block

DEVICE = torch.device("cuda" if torch.cuda.is_available() and sys.argv[1] == "check" else "cpu")


def geometry(examples, groups, channels, filters, size, window=(3, 3), stride=1, padding=(1, 1)):
    shapes = (examples, groups * channels, *size), (groups * filters, channels, *window)
    return Geometry(*shapes, [stride, stride], list(padding), [1, 1], groups)


CONVOLUTIONS = [
    geometry(3, 2, 32, 16, (7, 13)),
    geometry(2, 3, 5, 70, (4, 3), window=(1, 2), padding=(1, 0)),
    geometry(2, 1, 3, 4, (9, 8), window=(5, 3), stride=2, padding=(2, 0)),
]
FIRST_BLOCKS = [geometry(2, 2, 3, 40, (25, 23)), geometry(3, 1, 1, 70, (6, 9), window=(4, 4), padding=(0, 2))]


def check():
    """Each form against PyTorch in float64, and then a meta-gradient with the last form of every operator."""
    later_is_faster = iter(range(0, -(10**6), -1))
    chooser.seconds_for = lambda *_: next(later_is_faster)
    examiner = chooser.Chooser("full", uses_cache=False)
    with arithmetic("full", DEVICE):
        for examine, cases in (examine_convolution, CONVOLUTIONS), (examine_first_block, FIRST_BLOCKS):
            for case in cases:
                examine(examiner, case, torch.zeros((), device=DEVICE))

    torch.manual_seed(0)
    if DEVICE.type == "cpu":  # Inductor would take minutes.
        fs.engine.tracing.inductor.compile = lambda graph, _: graph
        fs.engine.autotuning.policy.has_machine_code = lambda *_: False
    blocks = [*block(1, 12, pool=True), *block(12, 12, pool=True), torch.nn.Flatten(), torch.nn.Linear(24, 2)]
    model, labels = torch.nn.Sequential(*blocks).to(DEVICE), torch.arange(2).repeat(2, 1)
    episodes = fs.Episodes(torch.rand(2, 2, 1, 9, 6), labels, torch.rand(2, 2, 1, 9, 6), labels)
    gradients, engines = [], (fs.Engine("plain"), fs.Engine(autotune=True))
    for engine in engines:
        model.zero_grad()
        fs.Learner(model, fs.method("maml", inner_steps=1, inner_lr=0.01), engine=engine).backward(episodes)
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    error = float((gradients[1] - gradients[0]).norm() / gradients[0].norm())
    return {"dropped": examiner.dropped, "alone": examiner.made, "in_a_model": engines[1].choices, "error": error}


def compile_for_gpus():
    """Every tile of every kernel, with no GPU to run them on."""
    import triton
    from triton.backends.compiler import GPUTarget

    from flatshot.engine.autotuning import candidates

    compiled, launch = [], triton.JITFunction.run

    def only_compile(kernel, *arguments, **options):
        binary = launch(kernel, *arguments, **options | {"warmup": True})
        about = {"kernel": kernel.__name__, "target": binary.metadata.target.arch, "shared": binary.metadata.shared}
        usage = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.metadata_group[f"{binary.name}.cubin"]]
        about["spilled"] = int(re.search(r"STACK:(\d+)", subprocess.check_output(usage, text=True))[1])
        compiled.append(about | {"bytes": len(binary.asm["cubin"]), "uses_tensor_cores": "mma" in binary.asm["ptx"]})

    def run_each(_, work, forms, arguments, require_right):
        for form in forms.values():
            form(*arguments)
        return form

    triton.JITFunction.run, candidates.runs_triton, chooser.Chooser.choose = only_compile, lambda _: True, run_each
    for capability, precision, dtype in (
        (80, "full", torch.float32),
        (90, "tf32", torch.float32),
        (90, "bf16", torch.bfloat16),
    ):
        driver = SimpleNamespace(
            get_current_device=lambda number=capability: number,
            get_current_stream=lambda _: 0,
            get_current_target=lambda number=capability: GPUTarget("cuda", number, 32),
        )
        triton.runtime.driver.set_active(driver)
        with arithmetic(precision, DEVICE):
            examine_convolution(
                chooser.Chooser(precision), geometry(2, 2, 64, 64, (7, 7)), torch.zeros((), dtype=dtype)
            )
            examine_first_block(chooser.Chooser(precision), geometry(2, 2, 3, 64, (8, 8)), torch.zeros((), dtype=dtype))
    return compiled


print(json.dumps({"check": check, "compile": compile_for_gpus}[sys.argv[1]]()))
