"""Ops whose inputs and outputs are lists."""

import numpy as np
import pytest
import torch

import phi
from phi import TensorMeta
from tests.optim_support import Pair, give_grads, new_params
from tests.support import copies, traced

CPU = {"backend": "CPU", "dtypes": ["float32", "float64"]}


@pytest.fixture
def seen():
    return []


@pytest.fixture
def scale_all(define_op, seen):
    """`factor * x + y` for each x."""

    @define_op(inplace={"out": "xs"})
    def scale_all(xs: list[TensorMeta], factor: TensorMeta, ys: list[TensorMeta] | None = None):
        return xs

    @phi.register_kernel(scale_all.name, **CPU, inputs={"ys": phi.Arg("float64")})
    def kernel(xs, factor, ys, out):
        seen.append((xs, ys))
        for index, (x, target) in enumerate(zip(xs, out, strict=True)):
            target.data.copy_(getattr(factor, "data", factor) * x.data + (ys[index].data if ys else 0))

    return scale_all.name


@pytest.mark.parametrize("container", [list, tuple, phi.TensorList])
def test_a_list_arrives_as_a_tensor_list(scale_all, seen, container):
    xs = [torch.ones(2), torch.ones(1, 3, dtype=torch.double)]
    result = phi.run(scale_all, container(xs), torch.tensor(2.0))
    assert [each.tolist() for each in result] == [[2, 2], [[2, 2, 2]]]
    ((listed, absent),) = seen
    assert (type(listed), len(listed), absent) == (phi.TensorList, 2, None)
    assert [each.dims for each in listed] == [(2,), (1, 3)]
    assert listed[1:].data[0] is xs[1]
    assert phi.explain(scale_all, xs, 2).key.dtype == "float64"


def test_only_the_items_that_need_it_are_copied(scale_all):
    xs, ys = (
        [torch.ones(2), torch.ones(3, 2).T, torch.ones(2)],
        [torch.ones(2).double(), torch.ones(3).double(), torch.ones(2)],
    )
    result, made = traced(f"{scale_all}_", xs, 2, ys)
    assert made == [("xs[1]", "layout"), ("ys[2]", "dtype"), ("xs[1]", "write_back")]
    assert made == copies(phi.explain(f"{scale_all}_", xs, 2, ys))
    assert result is xs
    assert all((x == 3).all() and x._version for x in xs)
    with phi.flags(forbid_copies=True), pytest.raises(phi.CopyForbiddenError, match=r"xs\[1\]: layout"):
        phi.run(f"{scale_all}_", xs, 2, ys)


def test_results_are_of_the_first_items_kind(scale_all):
    backwards = np.arange(3, dtype="float32")[::-1]
    assert [type(each) for each in phi.run(scale_all, [backwards, torch.ones(1)], 2)] == [np.ndarray] * 2
    assert [type(each) for each in phi.run(scale_all, [torch.ones(1), backwards], 2)] == [torch.Tensor] * 2
    assert type(phi.run(scale_all, [phi.DenseTensor(torch.ones(1))], 2)[0]) is phi.DenseTensor
    phi.run(f"{scale_all}_", [backwards], 2)
    assert backwards.tolist() == [4, 2, 0]


def test_other_shapes_get_their_own_plan(scale_all):
    for _ in range(2):
        for shapes in ([(2,), (3,)], [(3,), (2,)], [(2,)], [(2,), (3, 1)]):
            assert [each.shape for each in phi.run(scale_all, [torch.ones(x) for x in shapes], 2)] == shapes


def test_explains_metas(scale_all):
    plan = phi.explain(scale_all, [TensorMeta((2,), "float32", "gpu"), TensorMeta((3,), "float32")], 2)
    assert (plan.fallback, copies(plan)[0]) == (True, ("xs[0]", "backend"))
    assert [meta.dims for meta in plan.outputs["out"]] == [(2,), (3,)]
    with pytest.raises(phi.InvalidArgumentError, match=r"xs\[0\] is on gpu:0 but xs\[1\] is on gpu:1"):
        phi.explain(scale_all, [TensorMeta((2,), "float32", f"gpu:{index}") for index in (0, 1)], 2)


def test_one_output_from_a_list(define_op):
    @define_op()
    def concat(xs: list[TensorMeta]):
        return TensorMeta((sum(x.numel for x in xs),), xs[0].dtype)

    phi.register_kernel(concat.name, **CPU)(lambda xs, out: torch.cat(xs.data, out=out.data))
    same = torch.ones(2)
    assert phi.run(concat.name, [same, torch.zeros(1), same]).tolist() == [1, 1, 0, 1, 1]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2), "xs takes a list or tuple of tensors, not a Tensor"),
        (lambda: (x for x in [torch.ones(2)]), "not a generator"),
        (list, "xs is an empty list"),
        (lambda: [torch.ones(2), None], r"xs\[1\]: expected a torch tensor"),
        (lambda: [torch.ones(2), torch.ones(2).to_sparse()], r"xs\[1\]: a sparse"),
        (lambda: [torch.ones(2), torch.nested.nested_tensor([torch.ones(2)])], r"xs\[1\]: a nested"),
        (lambda: [torch.ones(2), torch.ones(2, device="meta")], r"xs\[1\]: a meta tensor"),
        (lambda: [torch.ones(2), torch.ones(2, requires_grad=True)], r"xs\[1\] requires grad"),
        (lambda: [torch.ones(2)] * 2, r"xs\[0\] is written in place, but overlaps xs\[1\]"),
    ],
)
def test_bad_lists(scale_all, seen, make, message):
    phi.run(f"{scale_all}_", [torch.ones(2), torch.ones(2)], 2)
    with pytest.raises(phi.InvalidArgumentError, match=message):
        phi.run(f"{scale_all}_", make(), 2)
    assert len(seen) == 1


def test_interleaved_items_do_not_overlap(scale_all):
    matrix = torch.ones(3, 4)
    phi.run(f"{scale_all}_", list(matrix.unbind(1)), 2)
    assert (matrix == 2).all()


def test_an_item_that_is_not_written_or_not_finite(scale_all):
    with phi.flags(check_nan_inf=True), pytest.raises(phi.NonFiniteError, match=r"out\[1\] holds NaN"):
        phi.run(scale_all, [torch.ones(1), torch.full((1,), torch.inf)], 2)
    phi.register_kernel(scale_all, **CPU, priority=1)(lambda out, **_: out[0].data.zero_())
    with pytest.raises(phi.InvalidArgumentError, match=r"out\[1\] .* was never written"):
        phi.run(scale_all, [torch.ones(1), torch.ones(1)], 2)


def test_long_lists_take_bounded_memory(scale_all, small_cache):
    for size in range(40):
        phi.run(scale_all, [torch.ones(size) for _ in range(10)], 2)
    assert small_cache() <= 20


def test_a_users_kernel_steps_an_optimizer():
    @phi.register_kernel("merged_adamw", **CPU)
    def descend(param_out, grad, learning_rate, **_):
        torch._foreach_sub_(param_out.data, grad.data, alpha=learning_rate)

    try:
        params = new_params("cpu")
        optimizer = Pair("AdamW", params, lr=0.5).step().ours
        give_grads(params)
        params[0].grad = None
        expected = [param.detach() - (0 if param.grad is None else param.grad / 2) for param in params]
        optimizer.step()
    finally:
        phi.unregister(descend)
    torch.testing.assert_close([param.detach() for param in params], expected)
