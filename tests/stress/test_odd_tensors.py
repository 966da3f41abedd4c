"""Every kind of tensor is read as torch would read it, or refused by name."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

import phi
from tests.optim_support import assert_same, everything_of, params_of
from tests.stress.workloads import assert_equal, new_optimizer, values

SIZE = 10  # of the last param of `new_optimizer`


class Tagged(torch.Tensor):
    pass


class Proxy(torch.Tensor):
    """Its own dims and memory are a decoy: every function goes to `inner`."""

    def __new__(cls, inner):
        proxy = torch.Tensor._make_subclass(cls, inner.new_zeros(SIZE))
        proxy.inner = inner
        return proxy

    @classmethod
    def __torch_function__(cls, function, _, args=(), kwargs=None):
        return function(*tree_map_only(cls, lambda x: x.inner, args), **(kwargs or {}))


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, _, args=(), kwargs=None):
        return function(*tree_map_only(cls, lambda x: x.inner, args), **(kwargs or {}))


def resized(x, nbytes, offset=0):
    view = x.new_empty(offset + len(x))[offset:].copy_(x)
    view.untyped_storage().resize_(nbytes)
    return view


READABLE = {
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "subclass": lambda x: x.as_subclass(Tagged),
    "proxy": Proxy,
    "negated": lambda x: torch._neg_view(-x),
    "lazy clone": lambda x: x._lazy_clone(),
    "just fits": lambda x: resized(x, 4 * (3 + SIZE), offset=3),
}
REFUSED = {
    "wrapper": (Wrapper, "a Wrapper has no memory"),
    "fake": (lambda x: FakeTensorMode().from_tensor(x), "a FakeTensor has no memory"),
    "functional": (torch._to_functional_tensor, "torch.func"),
    "batched": (lambda x: torch._C._functorch._add_batch_dim(x[None], 0, 1), "torch.vmap"),
    "zeros": (lambda x: torch._efficientzerotensor(x.shape, device=x.device), "autograd's zeros"),
    "freed": (lambda x: resized(x, 0, offset=3), "its storage was freed"),
    "a byte short": (lambda x: resized(x, 51, offset=3), "needs 52 bytes, but its storage was resized to 51"),
}
CALLS = [
    lambda x, plain: phi.run("add", plain, x),
    lambda x, plain: phi.run("merged_norm", [plain, x]),
    lambda x, _: phi.nn.fused_dropout_act_bias(x, training=False),
    lambda x, plain: phi.run("add_", x, plain),
]


def after_a_step(place):
    optimizer = new_optimizer(place)
    optimizer.step()
    return optimizer, params_of(optimizer)[-1]


@pytest.mark.parametrize("kind", READABLE)
def test_readable_in_calls(place, kind):
    for call in CALLS:
        x, plain = values(place, SIZE), values(place, SIZE, seed=1)
        expected = call(x.clone(), plain)
        assert call(READABLE[kind](x), plain).tolist() == expected.tolist()


@pytest.mark.parametrize("kind", [*READABLE, "wrapper"])
def test_readable_as_the_grad_of_a_replay(kind):
    (odd, param), (plain, _) = after_a_step("cpu"), after_a_step("cpu")
    param.grad = READABLE.get(kind, Wrapper)(param.grad)
    odd.step()
    plain.step()
    assert_same(odd, plain)


def test_a_proxy_in_a_list_is_not_taken_for_its_decoy(place):
    for size in (SIZE, 4):
        assert phi.run("merged_norm", [Proxy(torch.ones(size, device=place))]).item() == pytest.approx(size**0.5)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("kind", sorted(REFUSED.keys() - {"wrapper", "fake", "batched"}))  # see tests/interop
def test_refused_in_calls(place, kind):
    make, message = REFUSED[kind]
    for call in CALLS:
        x, plain = values(place, SIZE), values(place, SIZE)
        odd = make(x)
        call(x, plain)
        with pytest.raises(phi.InvalidArgumentError, match=message):
            call(odd, plain)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("role", ["grad", "exp_avg"])
@pytest.mark.parametrize("kind", sorted(REFUSED.keys() - {"wrapper"}))
def test_refused_in_a_replay(kind, role):
    make, message = REFUSED[kind]
    optimizer, param = after_a_step("cpu")
    state, before = optimizer.state[param], everything_of(optimizer)
    kept = state["exp_avg"]
    if role == "grad":
        param.grad = make(param.grad)
    else:
        state["exp_avg"] = make(kept)
    with pytest.raises(phi.InvalidArgumentError, match=message):
        optimizer.step()
    state["exp_avg"] = kept
    assert_same(optimizer, before)


def shrink_where_it_lies(tensor):
    """As when an allocator hands a freed block out again. Returns what owns the memory."""
    storage, address = tensor.untyped_storage(), tensor.data_ptr()
    if tensor.is_cuda:
        nbytes = storage.nbytes()
        storage.resize_(0).resize_(nbytes - 1)
        return None
    if not hasattr(storage, "_swap_data_ptr_"):
        pytest.skip("needs a newer torch")
    shorter = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes() - 1)
    storage._swap_data_ptr_(owner := torch.UntypedStorage())
    storage._swap_data_ptr_(shorter)
    assert tensor.data_ptr() == address
    return owner


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("call", [*CALLS, lambda x, plain: phi.run("add_", plain, x)])
def test_a_storage_that_shrinks_after_a_warm_call(place, call, wrapped):
    x, plain = values(place, SIZE).clone(), values(place, SIZE)
    plain = phi.DenseTensor(plain) if wrapped else plain  # which takes the path without a shortcut
    for _ in range(3):
        call(x, plain)
    _owner = shrink_where_it_lies(x)
    with pytest.raises(phi.InvalidArgumentError, match="its storage was resized to 39"):
        call(x, plain)


def test_a_short_storage_in_a_direct_call():
    kernel = phi.explain("scale", torch.ones(SIZE)).kernel
    x, out = phi.DenseTensor(torch.ones(SIZE)), phi.DenseTensor(torch.ones(SIZE))
    out.data.untyped_storage().resize_(4)
    with pytest.raises(phi.InvalidArgumentError, match="out needs 40 bytes"):
        kernel(x=x, scale=2.0, bias=0.0, bias_after_scale=True, out=out)


@pytest.mark.parametrize("strided", [True, False])
def test_an_input_that_no_wanted_output_needs_may_have_no_memory(device, strided):
    x, y, dout = (torch.full((3, 4), value, device=device).T for value in (2.0, 3.0, 5.0))
    x.untyped_storage().resize_(0)
    with phi.flags(use_stride_kernel=strided):
        for _ in range(2):
            assert phi.run("multiply_grad", x, y, dout, outputs=["dx"]).dx.unique().tolist() == [15]
            assert phi.run("multiply_grad", y, x, dout, outputs=["dy"]).dy.unique().tolist() == [15]
        with pytest.raises(phi.InvalidArgumentError, match="x has no memory"):
            phi.run("multiply_grad", x, y, dout)


@pytest.mark.parametrize("role", ["grad", "exp_avg", "lr"])
def test_a_storage_that_shrinks_after_a_step(role):
    optimizer, param = after_a_step("cpu")
    group, state = optimizer.param_groups[1], optimizer.state[param]
    group["lr"] = torch.tensor(0.1)
    optimizer.step()
    _owner = shrink_where_it_lies({"grad": param.grad, **state, **group}[role])
    with pytest.raises(phi.InvalidArgumentError, match="its storage was resized"):
        optimizer.step()


def test_state_is_not_copied_from_a_short_storage():
    optimizer, param = after_a_step("cpu")
    optimizer.state[param]["exp_avg"].untyped_storage().resize_(4)
    with pytest.raises(phi.InvalidArgumentError, match="param 2: exp_avg needs 40 bytes"):
        new_optimizer("cpu").load_state_dict(optimizer.state_dict())
    half = torch.nn.Parameter(torch.ones(SIZE, dtype=torch.bfloat16))
    half.grad = torch.ones_like(half)
    half.untyped_storage().resize_(4)
    with pytest.raises(phi.InvalidArgumentError, match="param needs 20 bytes"):
        phi.optim.AdamW([half], master_weights=True).step()


def test_a_dense_tensor_whose_data_has_gone():
    wrapped = phi.DenseTensor(x := torch.ones(SIZE))
    torch.utils.swap_tensors(x, torch.ones(SIZE, device="meta"))
    with pytest.raises(phi.InvalidArgumentError, match="a meta tensor has no data"):
        phi.run("add", wrapped, wrapped)


@pytest.mark.cuda
def test_a_dense_tensor_follows_its_param_to_the_gpu():
    model = torch.nn.Linear(4, 4).requires_grad_(False)
    wrapped = phi.DenseTensor(model.weight)
    phi.run("add", wrapped, wrapped)
    model.cuda()
    total = phi.run("add", wrapped, wrapped)
    assert total.place == "gpu:0"
    assert_equal([total.data], [2 * model.weight])
