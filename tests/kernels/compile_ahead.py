"""Compile the GPU kernels for one target, with no GPU, and print their assembly as JSON.

It is a script because a process that has Triton's interpreter on cannot compile.
"""

import json
import sys
from unittest import mock

import phi
from phi import functor as fn
from phi.core.memory.selected_rows import lazily
from phi.core.per_item import PerItem
from phi.kernels.gpu.lists.launch import BucketLoops
from phi.kernels.gpu.lists.lazy_rows import LazyRowsLaunch
from phi.kernels.gpu.loop_launch import LoopLaunch
from phi.kernels.gpu.loops import launchers
from phi.kernels.gpu.loops.compiler import compile_loop
from phi.kernels.gpu.loops.cuda_driver import has_plain_parameters
from phi.kernels.gpu.loops.triton_internals import plain_kernel, target_named
from phi.registry.execute.executor import Executor
from phi.registry.plan.call import describe as call_of
from phi.registry.plan.form import CallForm
from phi.registry.plan.planner import make_plan


def specs_of(
    op,
    dtype,
    moments,
    grad=None,
    scalars="gpu",
    extras=(),
    compatible=False,
    aligned=True,
    numel=5000,
    filled=False,
    **attributes,
):
    def meta(dtype, dims=(numel,), place="gpu"):
        return phi.TensorMeta(dims, dtype, place)

    optional = {"master_param": meta("float32"), "moment2_max": meta(moments), "skip_update": meta("bool", ())}
    optional["rho"] = meta("float32", (numel,) if filled else ())
    arguments = {
        "param": meta(dtype),
        "grad": meta(grad or dtype),
        "learning_rate": meta("float64", (), scalars),
        **dict.fromkeys(("moment1", "moment2"), meta(moments)),
        **dict.fromkeys(("beta1_pow", "beta2_pow"), meta("float32", (), scalars)),
        **{name: optional[name] for name in extras},
        **attributes,
    }
    return launches_of(op, arguments, compatible, aligned)


def launches_of(op, arguments, compatible=False, aligned=True):
    """The spec of every launch in one call's plan."""
    values = tuple(arguments.values())
    form = CallForm(op, tuple(arguments), values)
    call = call_of(form, values, form.adopt(values, allow_metas=True))
    with (
        phi.flags(use_accuracy_compatible_kernel=compatible),
        mock.patch.object(LoopLaunch, "__init__", autospec=True, side_effect=LoopLaunch.__init__) as built,
    ):
        flags = phi.core.flags.current_flags()
        Executor(form, call, make_plan(call, flags), flags)
    return [work.spec for each in built.call_args_list for work in each.args[0].variant(16 if aligned else 1)]


def list_launches_of(op, dtype, **more):
    def metas(dtype, dims=(5000,)):
        return [phi.TensorMeta(dims, dtype, "gpu")] * 3

    arguments = {"param": metas(dtype), "grad": metas(dtype), "learning_rate": 0.1, "step": metas("float32", ())}
    arguments |= dict.fromkeys(("moment1", "moment2"), metas(dtype)) | more
    if op == "merged_lamb_":
        arguments = {
            {"moment1": "exp_avg", "moment2": "exp_avg_sq", "learning_rate": "lr"}.get(name, name): x
            for name, x in arguments.items()
        }
    return list_specs(op, arguments)


def small_state_launches():
    def metas(dtype, dims=(40, 130)):
        return [phi.TensorMeta(dims, dtype, "gpu")] * 3

    arguments = dict.fromkeys(("param", "grad"), metas("bfloat16")) | {
        "step": metas("float32", ()),
        "max_grad_norm": 1.0,
    }
    arguments |= {"exp_avg": metas("int8"), "exp_avg_sq": metas("uint8"), "master_param": metas("int8")}
    arguments |= dict.fromkeys(("exp_avg_scales", "exp_avg_sq_scales"), metas("uint8", (40, 9)))
    return list_specs(phi.optim.Lamb._phi_rule.op_for({}).small.definition, arguments | {"multi_precision": True})


def list_specs(op, arguments):
    values = tuple(arguments.values())
    form, flags = CallForm(op, tuple(arguments), values), phi.core.flags.current_flags()
    call = call_of(form, values, form.adopt(values, allow_metas=True))
    with (
        mock.patch.object(BucketLoops, "loaded", autospec=True, side_effect=lambda launch: launch) as built,
        mock.patch.object(launchers, "load_passes") as finish,
    ):
        Executor(form, call, make_plan(call, flags), flags)
    passes = [work for each in built.call_args_list for work in each.args[0].passes]
    return [work.spec for work in (*passes, *finish.call_args.args[0])]


def lazy_rows_launches():
    dense, cell = phi.TensorMeta((50, 128), "bfloat16", "gpu"), phi.TensorMeta((1,), "float32", "gpu")
    arguments = {"param": dense, "grad": lazily(dense), "learning_rate": 0.1, "moment1": dense, "moment2": dense}
    with mock.patch.object(LazyRowsLaunch, "__init__", autospec=True, side_effect=LazyRowsLaunch.__init__) as built:
        launches_of("adam_", arguments | {"beta1_pow": cell, "beta2_pow": cell})
    return [work.spec for work in built.call_args.args[0].passes]


@phi.elementwise
def functions(x, like):
    return fn.round_to(fn.sin(x) + fn.cos(x), like) + fn.erf(x) + fn.log1p(x) + fn.expm1(x)


def strided_calls():
    def meta(dims=(4096, 4096), dtype="bfloat16", strides=None):
        return phi.TensorMeta(dims, dtype, "gpu", strides)

    dense, transposed, row, odd = meta(), meta(strides=(1, 4096)), meta((4096,)), meta((4096, 4097))
    return {
        "transposed": launches_of("add", {"x": dense, "y": transposed}),
        "short_rows": launches_of("add", {"x": meta((2**18, 24)), "y": meta((24,))}),
        "summed": launches_of("multiply_grad", {"x": dense, "y": row, "dout": transposed}),
        "complex": launches_of("multiply", {"x": meta(dtype="complex64"), "y": meta((4096, 1), "bool")}),
        "64_bit": launches_of("sum", {"x": meta((3, 8), "int32", (2**30, 1)), "axis": 0}),
        "functions": launches_of("functions", {"x": meta(dtype="float32"), "like": row}),
        "functions_float64": launches_of("functions", {"x": meta(dtype="float64"), "like": meta(dtype="float16")}),
        "dropout": launches_of("fused_dropout_act_bias", {"src": dense, "bias": row}),
        "dropout_grad": launches_of(
            "fused_dropout_act_bias_grad",
            {"dout": odd, "src": odd, "bias": meta((4097,)), "seed_offset": meta((2,), "int64")},
        ),
    }


def row_calls():
    def meta(*dims, dtype="bfloat16"):
        return phi.TensorMeta(dims, dtype, "gpu")

    x, row, table = meta(4096, 4096), meta(4096), meta(4096, 64)
    sums = {"x": x, "residual": x, "weight": row, "bias": row, "seed_offset": meta(2, dtype="int64")}
    return {
        "rms_norm": launches_of("rms_norm", {"x": x, "weight": row}),
        "norm_grad": launches_of("dropout_add_layer_norm_grad", sums | {"dout": x, "total": x}),
        "loss": launches_of("cross_entropy", {"logits": meta(4096, 128256), "label": meta(4096, dtype="int64")}),
        "rope": launches_of("rope", {"x": meta(4096, 128), "cos": table, "sin": table}),
    }


def describe(spec, target):
    compiled = compile_loop(spec, target)
    return {
        "assembly": compiled.asm["ptx" if target.backend == "cuda" else "amdgcn"],
        "binary_bytes": len(compiled.kernel),
        "plain_parameters": has_plain_parameters(compiled, spec) and plain_kernel(compiled).threads == 32 * spec.warps,
    }


def main(target_name):
    everything = {"extras": ("master_param", "moment2_max", "skip_update"), "multi_precision": True, "amsgrad": True}
    calls = {
        "float32": specs_of("adamw_", "float32", "float32"),
        "bfloat16": specs_of("adamw_", "bfloat16", "bfloat16", scalars="cpu"),
        "float16_with_every_option": specs_of("adamw_", "float16", "float32", grad="float32", **everything),
        "float64_out_of_place": specs_of("adam", "float64", "bfloat16", extras=("skip_update",)),
        "compatible": specs_of("adamw_", "float32", "float32", compatible=True),
        "compatible_float64": specs_of("adam_", "float64", "float64", scalars="cpu", compatible=True),
        "one_block": specs_of("adamw_", "float32", "float32", extras=("skip_update",), numel=100),
        "unaligned": specs_of("adamw_", "float32", "float32", scalars="cpu", aligned=False),
        "radam": specs_of("radam_", "float32", "float32", extras=("rho",)),
        "radam_one_block": specs_of("radam", "float64", "float64", extras=("rho",), numel=100),
        "radam_param_shaped": specs_of("radam_", "bfloat16", "float32", extras=("rho",), filled=True),
    }
    calls |= strided_calls() | row_calls()
    calls["merged"] = list_launches_of("merged_radam_", "bfloat16", max_grad_norm=1.0, stochastic_rounding=True)
    rates = PerItem((0.1, 0.2), [0, 1, 1])
    calls["lamb"] = list_launches_of("merged_lamb_", "bfloat16", learning_rate=rates, max_grad_norm=1.0)
    calls["small_state"] = small_state_launches()
    calls["lazy_rows"] = lazy_rows_launches()
    target = target_named(target_name)
    json.dump({name: [describe(spec, target) for spec in specs] for name, specs in calls.items()}, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1])
