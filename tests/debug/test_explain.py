import copy
import json
import pickle

import pytest
import torch

import phi
from phi import TensorMeta
from tests.support import add_axpy_kernel


def test_explain_runs_nothing_and_needs_no_gpu(axpy):
    seen = []
    kernel = add_axpy_kernel(axpy, seen=seen, backend="GPU", inputs={"y": phi.Arg("float16")})
    x = TensorMeta((64, 32), "float32", "gpu:3", strides=(1, 64), offset=5)
    plan = phi.explain(f"{axpy}_", x, torch.ones(32, 64).T)
    assert (plan.key.op, plan.key.backend, plan.key.layout, plan.key.dtype) == (axpy, "GPU", "STRIDED", "float32")
    assert (plan.kernel, plan.fallback, plan.place, seen) == (kernel, False, "gpu:3", [])
    assert [(each.argument, each.kind, each.nbytes) for each in plan.transforms] == [
        ("x", "layout", 8192),
        ("y", "backend", 4096),
        ("x", "write_back", 8192),
    ]
    assert all(cause in plan.transforms[1].reason for cause in ("gpu:3", "float16", "strides"))


def test_explain_has_no_kernel_where_run_would_raise(axpy):
    add_axpy_kernel(axpy)
    plan = phi.explain(axpy, torch.ones(1).double(), torch.ones(1))
    assert (plan.kernel, plan.transforms, len(plan.candidates)) == (None, [], 1)
    with pytest.raises(phi.InvalidArgumentError, match="alpha"):
        phi.explain(axpy, torch.ones(1), torch.ones(1), alpha="x")


def gpu_meta(*dims, dtype="bfloat16", **options):
    return TensorMeta(dims, dtype, "gpu", **options)


def test_the_text_has_everything_and_fits_a_screen():
    state = gpu_meta(64, 32, dtype="float32")
    with phi.flags(use_stride_kernel=False):
        plan = phi.explain(
            "adamw", gpu_meta(64, 32, strides=(1, 64)), gpu_meta(64, 32), 0.1, state, state, None, 0.9, 0.999
        )
    text = str(plan)
    facts = [str(plan.key), plan.kernel.source, "bfloat16 (64, 32)", "strides (1, 64)", "a Python number", "4096 bytes"]
    facts += [plan.transforms[0].reason, "learning_rate: dtype float64, backend ALL_BACKEND", "moment1_out"]
    facts += [word for kernel, reason in plan.candidates for word in (kernel.name, reason or "")]
    assert [fact for fact in facts if fact not in text] == []
    assert "to avoid it, keep it row-major, or let adamw_strided_triton read it in place" in text
    assert len(text.splitlines()) <= 36
    assert max(len(line) for line in text.splitlines() if plan.kernel.source not in line) <= 100
    assert repr(plan) == text


def test_long_lists_fit_a_screen_too():
    params = [gpu_meta(4, size, strides=(1, 4)) for size in range(2, 302)]
    steps = [gpu_meta(dtype="float32")] * 300
    with phi.flags(use_stride_kernel=False):
        text = str(phi.explain("merged_adamw_", params, params, 0.1, params, params, None, steps))
    assert len(text.splitlines()) <= 36
    assert "300 tensors" in text
    assert "param[0] and 299 more" in text


def test_json_and_notebooks(axpy):
    name = "<script>alert(1)</script>"
    add_axpy_kernel(axpy, name, inputs={"y": phi.Arg("float16")})
    add_axpy_kernel(axpy, "declines", priority=1, when=lambda: "<b>no</b>")
    plan = phi.explain(axpy, torch.ones(3, 2).T, torch.ones(2, 3))
    record = json.loads(plan.model_dump_json(indent=1))
    assert record == plan.model_dump(mode="json")
    assert record["key"] == {"op": axpy, "backend": "CPU", "layout": "STRIDED", "dtype": "float32"}
    assert (record["kernel"]["name"], record["inputs"]["x"]["strides"]) == (name, [1, 2])
    assert [(each["argument"], each["kind"], each["nbytes"]) for each in record["transforms"]] == [
        ("x", "layout", 24),
        ("y", "dtype", 12),
    ]
    assert [each["reason"] for each in record["candidates"]] == [None, "<b>no</b>"]
    assert "&lt;script&gt;" in plan._repr_html_()
    assert "<b>" not in plan._repr_html_()


def test_it_prints_when_nothing_fits_and_shows_aliases(axpy):
    x = torch.ones(2)
    assert "the op has no kernels" in str(phi.explain(axpy, x, x))
    assert json.loads(phi.explain(axpy, x, x).model_dump_json())["kernel"] is None
    assert "a view of dout" in str(phi.explain("add_grad", x, x, x, outputs="dx"))


def test_following_the_advice_removes_each_copy(axpy):
    add_axpy_kernel(axpy, backend="GPU", layout="NHWC", inputs={"y": phi.Arg("float16")})
    add_axpy_kernel(axpy, "on_host", dtypes="float64")
    dims = (2, 3, 4, 5)
    plan = phi.explain(axpy, TensorMeta(dims, "float32", "gpu"), TensorMeta(dims, "float32"))
    assert [each.advice for each in plan.transforms] == [
        "keep it channels-last, or register a STRIDED kernel",
        "keep it on gpu:0; and create it as float16, or add float32 to the kernel's override; "
        "and keep it channels-last, or register a STRIDED kernel",
    ]
    x, y = (TensorMeta(dims, dtype, "gpu", (60, 1, 15, 3)) for dtype in ("float32", "float16"))
    assert phi.explain(axpy, x, y).transforms == []
    doubles = TensorMeta(dims, "float64", "gpu")
    assert {each.advice for each in phi.explain(axpy, doubles, doubles).transforms} == {
        "register a GPU kernel for float64, or keep the call's tensors on the host"
    }


def test_it_equals_the_plan_that_runs():
    x = torch.ones(2, 3).T
    with phi.trace() as trace:
        phi.run("add", x, x)
    assert trace.events[0].plan == phi.explain("add", x, x)


def test_a_plan_is_pickled_with_its_kernels_by_name(axpy):
    x = torch.ones(3, 2)
    kernel = add_axpy_kernel(axpy)
    plans = [phi.explain(axpy, x.T, x.T), phi.explain("add_", x, 1), phi.explain("merged_norm", [x, x.half()])]
    pickled = pickle.dumps(plans)
    assert pickle.loads(pickled) == copy.deepcopy(plans) == plans
    phi.unregister(kernel)
    elsewhere, *_ = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert (str(elsewhere), elsewhere.model_dump()) == (str(plans[0]), plans[0].model_dump())
    with pytest.raises(phi.NotFoundError, match="is not registered here"):
        elsewhere.kernel()
