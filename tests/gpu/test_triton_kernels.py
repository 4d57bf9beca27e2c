"""Our Triton kernels: their numbers under Triton's interpreter, and the code that they compile to."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from realsys.models.cuda import experts, paged_attention, recurrent_steps, thresholds
from support.kernel_checks import HEADS, SPECIAL_HEADS

triton = pytest.importorskip("triton")

SHARED_MEMORY = 99 << 10  # of a block, on the 24 GB cards
TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32"}


def interpreted(script):
    """In a process of its own, since Triton chooses between interpreter and compiler when it is imported."""
    path = os.pathsep.join([str(Path(__file__).parent.parent), *sys.path])
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path}
    argv = [sys.executable, "-c", f"from support.kernel_checks import *; {script}"]
    done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_kernels_agree_with_float64_under_the_interpreter():
    script = "check_thresholds('cpu'); print(len(check_attention('cpu')), len(check_cascade('cpu', False)))"
    script += "; check_recurrent_steps('cpu')"
    script += "; from support.training_kernel_checks import *; check_softmax('cpu'); check_swiglu('cpu')"
    script += "; check_grouped_products('cpu')"
    assert interpreted(script) == ["3", "2"]


@pytest.mark.slow
def test_cascade_decoding_agrees_with_float64_for_every_kind_of_head():
    assert interpreted("print(len(check_cascade('cpu')))") == ["3"]


def resources(kernel, types, options, architecture, folder):
    """The bytes of spilled registers, and of shared memory. Pointers are aligned, as a launch would find them."""
    constants = {name: value for name, value in options.items() if name.isupper()}
    signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if kind.startswith("*")}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    compiled = triton.compile(source, target, {name: value for name, value in options.items() if name.islower()})
    (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    argv = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", folder / "kernel.cubin"]
    usage = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1]), compiled.metadata.shared


def attention_resources(shape, dtype, kind, architecture, folder):
    from realsys.models.cuda.attention_kernels import attend

    options = paged_attention.kernel_constants(shape, 16, dtype, kind == "prefill") | {"CASCADE": kind == "own keys"}
    if kind == "tiles":
        options = paged_attention.tile_constants(shape, 16, dtype, paged_attention.prefill_tile(shape, dtype))
    numbers, out = TYPES[dtype], TYPES[dtype] if kind == "prefill" else "*fp32"
    types = [numbers, numbers, *["*i32"] * 5, numbers, out, "*fp32", "fp32", "fp32", *["i32"] * 4]
    return resources(attend, types, options, architecture, folder)


def compiled_cases():
    """Each takes a second or two, so the quick tests have a sample that covers each value of each setting."""
    kinds = "decode", "prefill", "tiles", "own keys"
    quick = [(80, HEADS[0], torch.float32, "decode"), (90, HEADS[1], torch.bfloat16, "prefill")]
    quick += [(90, HEADS[2], torch.bfloat16, "own keys"), (80, HEADS[3], torch.bfloat16, "prefill")]
    quick += [(90, SPECIAL_HEADS["latent"], torch.bfloat16, "decode"), (90, HEADS[2], torch.bfloat16, "tiles")]
    cases = list(itertools.product((80, 90), HEADS, TYPES, kinds))
    cases += itertools.product((80, 90), SPECIAL_HEADS.values(), [torch.bfloat16], kinds)
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.slow, id=str(case)) for case in cases]


@pytest.mark.parametrize(("architecture", "shape", "dtype", "kind"), compiled_cases())
def test_attention_compiles_without_spills(architecture, shape, dtype, kind, tmp_path):
    spilled, shared = attention_resources(shape, dtype, kind, architecture, tmp_path)
    assert spilled == 0 and shared <= SHARED_MEMORY


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_small_kernels_compile_without_spills(architecture, tmp_path):
    from realsys.models.cuda.attention_kernels import merge_splits
    from realsys.models.cuda.sampling_kernels import find_thresholds

    sizes = {"SIZE": 512, "PADDED_SIZE": 512, "MAX_SPLITS": paged_attention.MAX_SPLITS, "CASCADE": True}
    assert (
        resources(merge_splits, ["*fp32", "*fp32", "*i32", "*bf16", *["i32"] * 3], sizes, architecture, tmp_path)[0]
        == 0
    )
    assert resources(find_thresholds, ["*fp32"] * 4 + ["i32"], thresholds.OPTIONS, architecture, tmp_path)[0] == 0


@pytest.mark.parametrize(("architecture", "dtype"), [(80, "*fp32"), (90, "*bf16")])
def test_the_trainer_s_kernels_compile_without_spills(architecture, dtype, tmp_path):
    from realsys.models.cuda import training_kernels as kernels

    types, options = ["*fp32", "*i64", dtype, "*fp32", "fp32"], kernels.SOFTMAX_OPTIONS | {"WIDTH": 151936}
    assert resources(kernels.softmax, types, options, architecture, tmp_path)[0] == 0
    for kernel in (kernels.swiglu, kernels.swiglu_backward):
        assert resources(kernel, [dtype] * 3 + ["i32"], kernels.SWIGLU_OPTIONS, architecture, tmp_path)[0] == 0


@pytest.mark.parametrize(
    ("architecture", "dtype", "rows"),
    [(80, torch.bfloat16, 256)]
    + [pytest.param(a, d, r, marks=pytest.mark.slow) for a in (80, 90) for d in TYPES for r in (64, 1 << 16)],
)
def test_the_grouped_products_compile_without_spills(architecture, dtype, rows, tmp_path):
    from realsys.models.cuda import expert_kernels as kernels

    weight, kind = torch.empty(128, 1536, 2048, dtype=dtype, device="meta"), TYPES[dtype]
    for kernel, types, options in (
        (kernels.product, [kind, kind, "*i32", kind], experts.product_options(weight, rows)),
        (kernels.product, [kind, kind, "*i32", kind], experts.product_options(weight.mT, rows)),
        (kernels.add_weight_gradient, [kind, kind, "*i32", "*fp32"], experts.gradient_options(weight, dtype)),
    ):
        spilled, shared = resources(kernel, types, options, architecture, tmp_path)
        assert spilled == 0 and shared <= SHARED_MEMORY


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_the_recurrent_kernels_compile_without_spills(architecture, tmp_path):
    from realsys.models.cuda.recurrent_kernels import convolve_step, scan_step

    places = ["*fp32", "*i64", "i32"]
    options = recurrent_steps.convolve_options(8192, 4)
    assert resources(convolve_step, ["*bf16"] * 3 + places, options, architecture, tmp_path)[0] == 0
    types = ["*bf16"] * 3 + ["*fp32", "*bf16", "*bf16", *places]
    options = recurrent_steps.scan_options((32, 128, 128), 16, 1, True)  # Qwen3.5-9B's
    assert resources(scan_step, types, options, architecture, tmp_path)[0] == 0
