import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import phi
from phi.registry.execute.copying import set_copy_hook
from tests.support import add_axpy_kernel, copies, on_host, traced


def test_an_input_keeps_its_dtype_unless_it_is_overridden(axpy):
    seen = []
    add_axpy_kernel(axpy, seen=seen)
    assert traced(axpy, torch.ones(2), torch.ones(2).double())[1] == []
    add_axpy_kernel(axpy, seen=seen, priority=1, inputs={"y": phi.Arg(dtype=("float32", "bfloat16"))})
    assert traced(axpy, torch.ones(2), torch.ones(2).bfloat16())[1] == []
    assert traced(axpy, torch.ones(2), torch.ones(2).double())[1] == [("y", "dtype")]
    assert [y.dtype for _, y, _ in seen] == ["float64", "bfloat16", "float32"]


def test_output_overrides_may_depend_on_the_key(axpy):
    def widen(key):
        return {"out": phi.Arg("float32")} if key.dtype == "float16" else {}

    add_axpy_kernel(axpy, dtypes=["float16", "float64"], outputs=widen)
    x = torch.ones(2).half()
    assert (phi.run(axpy, x, x).dtype, phi.run(axpy, x.double(), x).dtype) == (torch.float32, torch.float64)
    with pytest.raises(phi.InvalidArgumentError, match="x is written in place, but is float16, where out is float32"):
        phi.run(f"{axpy}_", x, x.clone())


@pytest.mark.parametrize(
    ("backend", "y_on_host", "y_place", "made"),
    [
        (None, True, "gpu:0", [("y", "backend")]),
        ("CPU", False, "cpu", [("y", "backend")]),
        ("ALL_BACKEND", True, "cpu", []),
        ("ALL_BACKEND", False, "gpu:0", []),
    ],
)
def test_backend_overrides(axpy, gpu, backend, y_on_host, y_place, made):
    seen = []
    add_axpy_kernel(axpy, seen=seen, backend="GPU", inputs={"y": phi.Arg(backend=backend)})
    x = torch.ones(2, device=gpu)
    out, actual = traced(axpy, x, on_host(x) if y_on_host else x)
    assert (out.tolist(), actual, seen[0][1].place) == ([2, 2], made, y_place)


def test_an_output_is_allocated_on_its_overrides_backend(axpy, gpu):
    add_axpy_kernel(axpy, backend="GPU", outputs={"out": phi.Arg(backend="CPU")})
    x = torch.ones(2, device=gpu)
    assert phi.run(axpy, phi.DenseTensor(x), x).place == "cpu"
    assert traced(f"{axpy}_", x, x.clone())[1] == [("x", "write_back")]
    assert x.tolist() == [2, 2]


@given(
    layout=st.sampled_from(list(phi.Layout)),
    dims=st.lists(st.integers(0, 3), max_size=5),
    x_dtype=st.sampled_from([None, "float64"]),
    inplace=st.booleans(),
    data=st.data(),
)
def test_any_view_reaches_any_kernel_as_it_asked(axpy, layout, dims, x_dtype, inplace, data):
    def view():
        order = data.draw(st.permutations(range(len(dims))))
        steps = [data.draw(st.integers(1, 2)) for _ in dims]
        base = torch.randn([dims[axis] * step for axis, step in zip(order, steps, strict=True)])
        return base, base[tuple(slice(None, None, step) for step in steps)].permute(np.argsort(order).tolist())

    (base, x), (_, y), seen, hooked = view(), view(), [], []
    expected, untouched = x + y, float(base.double().sum() - x.double().sum())
    kernel = add_axpy_kernel(axpy, seen=seen, layout=layout, inputs={"x": phi.Arg(x_dtype)})
    name = axpy + "_" * inplace
    previous = set_copy_hook(lambda dst, src: hooked.append(dst.copy_(src).nbytes))
    try:
        plan = phi.explain(name, x, y)
        out, made = traced(name, x, y)
    finally:
        set_copy_hook(previous)
        phi.unregister(kernel)

    torch.testing.assert_close(out, expected)
    assert (out is x) == inplace
    assert float(base.double().sum() - x.double().sum()) == pytest.approx(untouched, abs=1e-9)
    assert made == copies(plan)
    assert hooked == [transform.nbytes for transform in plan.transforms]
    if layout == "STRIDED":
        assert made == ([("x", "dtype")] if x_dtype else [])
    else:
        last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(dims)) if layout == "NHWC" else None
        for meta in seen[0]:
            handed = torch.empty_strided(meta.dims, meta.strides)
            assert not meta.numel or handed.is_contiguous(memory_format=last or torch.contiguous_format)


def test_a_new_output_never_has_a_broadcast_inputs_strides(axpy):
    add_axpy_kernel(axpy, layout="STRIDED")
    assert phi.run(axpy, torch.ones(()).expand(2, 3), torch.ones(2, 3)).stride() == (3, 1)
    assert phi.run(axpy, torch.ones(6, 2).T[:, ::2], torch.ones(2, 3)).stride() == (1, 2)


def read_only(array):
    array.flags.writeable = False
    return array


AWKWARD = {
    "reversed": lambda values: values[::-1, ::-1].copy()[::-1, ::-1],
    "swapped": lambda values: values.astype(values.dtype.newbyteorder()),
    "record_field": lambda values: np.rec.fromarrays([values.astype("i1"), values]).view(np.ndarray)["f1"],
    "read_only": lambda values: read_only(values.copy()),
}


@pytest.mark.parametrize("layout", ["ALL_LAYOUT", "STRIDED"])
@pytest.mark.parametrize("kind", AWKWARD)
def test_arrays_that_torch_cannot_view(axpy, kind, layout):
    add_axpy_kernel(axpy, layout=layout)
    values = np.arange(6, dtype="float32").reshape(2, 3)
    x = AWKWARD[kind](values)
    out, made = traced(axpy, x, values)
    assert (type(out), out.tolist(), made) == (np.ndarray, (2 * values).tolist(), [("x", "layout")])
    with phi.flags(forbid_copies=True), pytest.raises(phi.CopyForbiddenError):
        phi.run(axpy, values, x)

    if kind == "read_only":
        with pytest.raises(phi.InvalidArgumentError, match="x is written in place, but is read-only"):
            phi.run(f"{axpy}_", x, values)
    else:
        out, made = traced(f"{axpy}_", x, values)
        assert out is x
        assert (x.tolist(), made) == ((2 * values).tolist(), [("x", "layout"), ("x", "write_back")])


def test_a_reversed_array_reaches_the_gpu_and_comes_back(define_op, gpu):
    @define_op(key=["x", "y"], inplace={"out": "x"})
    def op(x: phi.TensorMeta, y: phi.TensorMeta, *, alpha: float = 1.0):
        return x

    add_axpy_kernel(op.name, backend="GPU")
    x, y = np.arange(3, dtype="float32")[::-1], torch.ones(3, device=gpu)
    out, made = traced(op.name, x, y)
    assert (out.tolist(), made) == ([3, 2, 1], [("x", "layout"), ("x", "backend"), ("out", "backend")])
    assert [kind for _, kind in traced(f"{op.name}_", x, y)[1]] == ["layout", "backend", "write_back", "write_back"]
    assert x.tolist() == [3, 2, 1]


def test_overlap_is_found_across_numpy_and_torch(axpy):
    add_axpy_kernel(axpy)
    array = np.arange(6, dtype="float32")
    with pytest.raises(phi.InvalidArgumentError, match="overlaps y"):
        phi.run(f"{axpy}_", array[3:0:-1], torch.from_numpy(array)[3:])
    phi.run(f"{axpy}_", array[2::-1], torch.from_numpy(array)[3:])
    assert array.tolist() == [5, 5, 5, 3, 4, 5]


def test_a_lazily_conjugated_view_is_resolved(axpy):
    @phi.register_kernel(axpy, backend="CPU", layout="STRIDED", dtypes="complex64")
    def raw_bytes(x, y, *, alpha, out):
        out.numpy()[...] = x.numpy() + y.numpy()

    x = torch.tensor([1j, 2j])
    assert phi.run(axpy, x, x.clone()).tolist() == [2j, 4j]
    out, made = traced(axpy, x, x.clone().conj())
    assert (out.tolist(), made) == ([0, 0], [("y", "layout")])


@pytest.mark.parametrize("like", [torch.ones(3, 2).T, np.ones((2, 3))[::-1]], ids=["transposed", "reversed"])
def test_meta_only_inputs_are_never_copied(define_op, like):
    @define_op(meta_only="like")
    def fill(value: phi.TensorMeta, like: phi.TensorMeta):
        return phi.TensorMeta(like.dims, value.dtype)

    @phi.register_kernel(fill.name, backend="CPU", dtypes="float32")
    def kernel(value, like, out):
        out.data.copy_(value.data.expand(like.dims))

    out, made = traced(fill.name, torch.tensor(2.0), like)
    assert (out.tolist(), made) == ([[2] * 3] * 2, [])


def test_forbid_copies(axpy):
    add_axpy_kernel(axpy, inputs={"y": phi.Arg("float32")})
    x = torch.ones(2, 2).T
    phi.run(axpy, x, x)
    with phi.flags(forbid_copies=True):
        with pytest.raises(phi.CopyForbiddenError, match=rf"(?s){axpy}_.*test_transforms.py.*x: layout, 16 bytes"):
            phi.run(f"{axpy}_", x, torch.ones(2, 2))
        assert (x._version, x.sum()) == (0, 4)
        assert copies(phi.explain(axpy, x, x)) == [("x", "layout"), ("y", "layout")]
        assert traced(axpy, torch.ones(1), torch.ones(1).double())[1] == [("y", "dtype")]


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::phi.FallbackWarning")
@pytest.mark.parametrize("lazy", [torch.conj, lambda x: x.conj().imag], ids=["conjugated", "negated"])
@pytest.mark.parametrize("columns", [slice(None), slice(5), slice(1)], ids=str)
def test_a_lazy_sign_survives_a_copy_between_devices(lazy, columns):
    on_host = torch.randn(4, 6, dtype=torch.complex64)
    x, y = lazy(on_host.cuda()[:, columns]), lazy(on_host[:, columns])
    plain = y.resolve_conj().resolve_neg()
    assert torch.equal(phi.run("add", x, y).cpu(), 2 * plain)
    with phi.flags(disabled_kernels="*_triton"):
        assert torch.equal(phi.run("scale", x, bias=1).cpu(), plain + 1)
        phi.run("scale_", x, bias=1)
    assert torch.equal(x.resolve_conj().resolve_neg().cpu(), plain + 1)
