import itertools
import warnings

import numpy as np
import pytest
import torch

import phi
from phi import TensorMeta
from tests.support import add_axpy_kernel, copies, promoted_by_torch

DIMS = (2, 3, 4, 5)
ROW_MAJOR = TensorMeta(DIMS, "float32")
CHANNELS_LAST = TensorMeta(DIMS, "float32", strides=(60, 1, 15, 3))
GAPS = TensorMeta(DIMS, "float32", strides=(120, 40, 10, 2))


def ranking(op, *metas):
    """The kernels in the order that they win, as each winner is disabled in turn."""
    names = []
    while True:
        with phi.flags(disabled_kernels=names):
            kernel = phi.explain(op, *metas).kernel
        if kernel is None:
            return names
        names.append(kernel.name)


@pytest.mark.parametrize(
    ("metas", "layout", "order"),
    [
        ((ROW_MAJOR, ROW_MAJOR), "NCHW", ["STRIDED", "NCHW", "ALL_LAYOUT", "NHWC"]),
        ((CHANNELS_LAST, CHANNELS_LAST), "NHWC", ["STRIDED", "NHWC", "ALL_LAYOUT", "NCHW"]),
        ((ROW_MAJOR, CHANNELS_LAST), "STRIDED", ["STRIDED", "ALL_LAYOUT", "NCHW", "NHWC"]),
        ((GAPS, GAPS), "STRIDED", ["STRIDED", "ALL_LAYOUT", "NCHW", "NHWC"]),
    ],
)
def test_layouts_in_order(axpy, metas, layout, order):
    for name in ("NHWC", "ALL_LAYOUT", "NCHW", "STRIDED"):
        add_axpy_kernel(axpy, name, layout=name)
    assert phi.explain(axpy, *metas).key == (axpy, "CPU", layout, "float32")
    assert ranking(axpy, *metas) == order
    with phi.flags(use_stride_kernel=False):
        assert ranking(axpy, *metas) == order[1:]


def test_priority_goes_before_layout_but_not_before_candidacy(axpy):
    add_axpy_kernel(axpy, "strided", layout="STRIDED")
    add_axpy_kernel(axpy, "dense", priority=1)
    add_axpy_kernel(axpy, "other_layout", layout="NHWC", priority=2)
    add_axpy_kernel(axpy, "any_backend", backend="ALL_BACKEND", priority=1)
    assert ranking(axpy, ROW_MAJOR, ROW_MAJOR) == ["dense", "any_backend", "strided", "other_layout"]


def test_only_the_highest_rank_inputs_decide_the_layout(define_op):
    op = define_op()(rule_of_two)
    assert phi.explain(op.name, CHANNELS_LAST, TensorMeta((5,), "float32", strides=(2,))).key.layout == "NHWC"


def test_every_loser_has_a_reason(axpy):
    add_axpy_kernel(axpy, "on_gpu", backend="GPU")
    add_axpy_kernel(axpy, "doubles", dtypes="float64")
    add_axpy_kernel(axpy, "picky", priority=5, when=lambda x, alpha: (x.numel > 999 and alpha) or "too small")
    add_axpy_kernel(axpy, "curt", priority=4, when=lambda **_: False)
    add_axpy_kernel(axpy, "slow", priority=-1)
    add_axpy_kernel(axpy, "plain")
    assert {each.kernel.name: each.reason for each in phi.explain(axpy, ROW_MAJOR, ROW_MAJOR).candidates} == {
        "plain": None,
        "on_gpu": "its backend is GPU, not CPU",
        "doubles": "its dtypes are float64, not float32",
        "picky": "too small",
        "curt": "its `when` returned False",
        "slow": "its priority -1 is below plain's 0",
    }


def test_when_sees_metas_before_transforms_and_without_offsets(axpy):
    seen = []
    add_axpy_kernel(axpy, inputs={"y": phi.Arg("float32")}, when=lambda **given: seen.append(given) or True)
    phi.run(axpy, torch.ones(3), torch.ones(7, dtype=torch.int8)[1::2], alpha=2)
    assert seen == [{"x": TensorMeta((3,), "float32"), "y": TensorMeta((3,), "int8", strides=(2,)), "alpha": 2.0}]


def test_no_kernel_shows_the_key_and_the_reasons(axpy):
    with pytest.raises(phi.NotFoundError, match="the op has none"):
        phi.run(axpy, torch.ones(1), torch.ones(1))
    add_axpy_kernel(axpy, when=lambda: "not today")
    with pytest.raises(phi.NotFoundError, match=rf"(?s)\({axpy}, CPU, NCHW, float32\).*axpy_kernel.*not today"):
        phi.run(axpy, torch.ones(1), torch.ones(1))


def rule_of_two(x: TensorMeta, y: TensorMeta):
    return x


@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:BComplex32")
def test_key_dtype_is_promoted_as_in_torch(define_op):
    op = define_op(key=["x", "y"])(rule_of_two)
    dtypes = [torch.bool, torch.uint8, torch.int32, torch.float16, torch.bfloat16, torch.float64, torch.complex64]
    operands = [*(torch.ones(dims, dtype=dtype) for dtype in dtypes for dims in ((), (2,))), True, 2, 2.5]
    for x, y in itertools.product(operands, repeat=2):
        assert phi.explain(op.name, x, y).key.dtype.torch_dtype == promoted_by_torch(x, y), (x, y)


def test_key_is_on_the_gpu_if_any_key_input_is(define_op):
    on_gpu = TensorMeta(DIMS, "float32", "gpu:0")
    assert phi.explain(define_op(key=["x", "y"])(rule_of_two).name, ROW_MAJOR, on_gpu).key.backend == "GPU"
    assert phi.explain(define_op()(rule_of_two).name, ROW_MAJOR, on_gpu).key.backend == "CPU"


def test_fallback_copies_both_ways_and_warns_once(axpy, gpu):
    seen = []
    add_axpy_kernel(axpy, seen=seen)
    x = torch.ones(3, device=gpu)
    with warnings.catch_warnings(record=True) as caught, phi.trace() as trace:
        warnings.simplefilter("always")
        out = phi.run(axpy, x, x, alpha=2)
        phi.run(axpy, x[:2], x[:2])
        phi.run(f"{axpy}_", x, np.ones(3, "float32"))
    assert [(each.category, each.filename) for each in caught] == [(phi.FallbackWarning, __file__)]
    assert (out.tolist(), out.device, x.tolist()) == ([3] * 3, x.device, [2] * 3)
    assert {meta.place for metas in seen for meta in metas} == {"cpu"}
    assert all(event.fallback for event in trace.events)
    assert copies(trace.events[0]) == [("x", "backend"), ("y", "backend"), ("out", "backend")]
    assert copies(trace.events[2]) == [("x", "backend"), ("x", "write_back")]
    with phi.flags(enable_api_kernel_fallback=False), pytest.raises(phi.NotFoundError, match="fallback is off"):
        phi.run(axpy, x, x)
