"""The generated code is vector code, for this CPU and for those that it is not."""

import re
from unittest import mock

import pytest
import torch

import phi
from phi import functor as fn
from phi.kernels.cpu.isa import AVX2, AVX512, BASELINE
from phi.kernels.cpu.jit import kernel, lists, llvm, rows
from phi.registry.plan.cache import cache
from tests.adam_support import adam_arguments
from tests.optim_support import new_params, train
from tests.radam_support import SCALARS, radam_arguments
from tests.support import FLOATS, register_functor

TARGETS = {
    "avx512": llvm.Target(AVX512, "x86_64-unknown-linux-gnu"),
    "avx2": llvm.Target(AVX2, "x86_64-unknown-linux-gnu"),
    "sse2": llvm.Target(BASELINE, "x86_64-unknown-linux-gnu"),
    "aarch64": llvm.Target(BASELINE, "aarch64-unknown-linux-gnu"),
}
# What the loop must hold. {p} is x86's suffix for packed floats, and {lanes} is NEON's.
IN_THE_LOOP = {
    "avx512": [r"vfn?madd\d+{p}\s.*%zmm", r"vsqrt{p}\s+%zmm", r"vdiv{p}\s+%zmm", "prefetcht0"],
    "avx2": [r"vfn?madd\d+{p}\s.*%ymm", r"vsqrt{p}\s+%ymm", r"vdiv{p}\s+%ymm", "prefetcht0"],
    "sse2": [r"\smul{p}\s.*%xmm", r"\ssqrt{p}\s+%xmm", r"\sdiv{p}\s+%xmm"],
    "aarch64": [r"fmla\s+v\d+\.{lanes}", r"fsqrt\s+v\d+\.{lanes}", r"fdiv\s+v\d+\.{lanes}", "prfm"],
}
SCALAR_WORK = r"\s(v?(add|sub|mul|div|sqrt|fn?madd\d+)s[sd]\s|f(add|sub|mul|div|sqrt|madd)\s+[sd]\d|callq?\s|blr?\s)"
BEYOND_THE_TARGET = {"avx2": r"%zmm|%k[0-7]", "sse2": r"\n\s+(v[a-z]|\w*blend|round|pshufb|pmov[sz]x|pm(in|ax)[su]d)"}


def assembly_of(target, op, **arguments):
    """All of it, and the loop over whole vectors."""
    cache.invalidate()
    with mock.patch.object(kernel, "compile_kernel") as compile_kernel:
        phi.run(op, **arguments)
    cache.invalidate()
    spec = compile_kernel.call_args.args[0]._replace(prefetch=True, interleave=target == "avx512")
    text = llvm.assembly(kernel.kernel_module(spec, TARGETS[target]), TARGETS[target])
    (loop,) = (block for block in re.split(r"\n(?=\.LBB)", text) if re.search("prefetch|prfm", block))
    assert not re.search(SCALAR_WORK, loop)
    assert not re.search(BEYOND_THE_TARGET.get(target, "$^"), text)
    assert not re.search(r"__(extend|trunc|gnu)\w+", text), "the process may lack the compiler's helper functions"
    return text, loop


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", ["adamw_", "radam_"])
@pytest.mark.parametrize("target", TARGETS)
def test_the_loop_is_vector_code(target, op, dtype):
    arguments = (radam_arguments if op == "radam_" else adam_arguments)((3,), "cpu", dtype, moments=dtype)
    text, loop = assembly_of(target, op, **arguments)
    suffixes = {"p": "pd", "lanes": "2d"} if dtype == torch.float64 else {"p": "ps", "lanes": "4s"}
    for pattern in IN_THE_LOOP[target]:
        assert re.search(pattern.format(**suffixes), loop), pattern
    assert "maskmov" not in loop
    if dtype == torch.float16 and target != "sse2":
        assert re.search("vcvtps2ph|fcvtn", loop)
    assert re.search(r"ldmxcsr|msr\s+FPCR", text)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_the_loop_over_rows_compiles_for_any_view(target):
    x = torch.ones(4, 6).half()
    cache.invalidate()
    with mock.patch.object(rows, "compile_rows") as compile_rows:
        phi.run("softmax", x.T)
        phi.run("rope", x, x[:, :4], x[:, :4])
        phi.run("dropout_add_layer_norm_grad", x, x, x[0], x[0], torch.ones(2).long(), dout=x, total=x)
    cache.invalidate()
    for call in compile_rows.call_args_list:
        text = llvm.assembly(rows.row_module(call.args[0], TARGETS[target]), TARGETS[target])
        assert re.search(r"mulps|fmul\s+v", text)
        assert not re.search(BEYOND_THE_TARGET.get(target, "$^"), text)
        assert not re.search(r"__(extend|trunc|gnu)\w+", text)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_avx512_has_one_masked_tail(dtype):
    text, loop = assembly_of("avx512", "adamw_", **adam_arguments((3,), "cpu", dtype, moments=dtype))
    tail, registers = text.replace(loop, ""), 1 if dtype.itemsize == 2 else 2
    assert len(re.findall(r"vmov\w+\s+[^%\s]*\(.*\), %zmm\d+ \{%k\d\} \{z\}", tail)) == 4 * registers
    assert len(re.findall(r"vmov\w+\s+%zmm\d+, [^%\s]*\(.*\) \{%k\d\}", tail)) == 3 * registers


@pytest.mark.parametrize("target", TARGETS)
def test_every_option_compiles(target):
    everything = adam_arguments((3,), "cpu", torch.float16, master=True, amsgrad=True, skip_update=torch.tensor(False))
    assembly_of(target, "adamw", **everything | {"learning_rate": torch.tensor(0.1).half()})
    assembly_of(target, "adam", **adam_arguments((3,), "cpu", torch.float64, moments=torch.bfloat16))
    assembly_of(target, "radam", **radam_arguments((3,), "cpu", torch.bfloat16, shaped=SCALARS, master=True))
    if target != "sse2":  # there, an exact fma is the C library's
        with phi.flags(use_accuracy_compatible_kernel=True):
            assert re.search("fn?madd|fml[as]", assembly_of(target, "adamw_", **everything)[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_exp_log_and_floor_call_no_library(define_op, target, dtype):
    @define_op()
    def op(x: phi.TensorMeta):
        return x

    register_functor(op.name, fn.Functor(lambda x: {"out": fn.floor(fn.log(fn.exp(x)))}))
    text, _ = assembly_of(target, op.name, x=torch.ones(3, dtype=dtype))
    assert not re.search(r"\b(exp|log|floor)f?\b", text)


@pytest.mark.parametrize("target", TARGETS)
def test_the_tile_loop_is_vector_code(target):
    x, row = torch.ones(40, 40, dtype=torch.float16), torch.ones(40, dtype=torch.float16)
    text, loop = assembly_of(target, "multiply_grad", x=x, y=row, dout=x.T)
    assert re.search(r"addps|fadd\s+v\d+\.4s", loop), "a few terms are added in float32"
    assert re.search(r"addpd|fadd\s+v\d+\.2d", text), "sums are kept in float64"


@pytest.mark.parametrize("target", TARGETS)
def test_dropout_is_vector_code(target):
    text, _ = assembly_of(target, "fused_dropout_act_bias", src=torch.ones(40, 40), bias=torch.ones(40))
    assert re.search(r"pmuludq|umull2?\s+v", text), "Philox multiplies several blocks at once"


@pytest.mark.parametrize("target", TARGETS)
def test_the_many_tensor_loops_are_vector_code(target):
    cache.invalidate()
    with mock.patch.object(lists, "compile_list_kernel", side_effect=lists.compile_list_kernel) as compiled:
        train(phi.optim.AdamW(new_params("cpu", torch.bfloat16), max_grad_norm=1, stochastic_rounding=True), [0])
    step, norm = (call.args[0] for call in compiled.call_args_list)
    texts = [llvm.assembly(lists.list_module(spec, TARGETS[target]), TARGETS[target]) for spec in (step, norm)]
    for pattern in IN_THE_LOOP[target][:3]:
        assert re.search(pattern.format(p="ps", lanes="4s"), texts[0]), pattern
    assert not any(re.search(BEYOND_THE_TARGET.get(target, "$^"), text) for text in texts)
