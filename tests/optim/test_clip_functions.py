"""`grad_norm`, `step(grad_norm=...)` and `clip_grad_norm_`."""

import inspect
import math

import pytest
import torch

import phi
from phi.optim import clip_grad_norm_, grad_norm
from tests.optim_support import Pair, assert_same, everything_of, give_grads, new_params, train, twins_of, widened
from tests.support import same_bits

SHAPES = [(3,), (33, 35), (), (0, 4)]
slow = pytest.mark.slow


def having(*grads):
    params = [torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params


def with_grads(device="cpu", dtype=torch.float32):
    return having(*(torch.randn(shape, dtype=dtype, device=device) for shape in SHAPES))


def clips_as_torch(params, *arguments, **options):
    """Against torch's on dense float64 copies. Returns the norm."""
    grads = [param.grad for param in params]
    twins = having(*(widened(grad).to_dense().resolve_conj().resolve_neg().contiguous() for grad in grads))
    wanted = torch.nn.utils.clip_grad_norm_(twins, *arguments, **options)
    norm = clip_grad_norm_(params, *arguments, **options)
    bound = 1e-12 if all(grad.dtype.to_real() is torch.float64 for grad in grads) else 1e-5
    torch.testing.assert_close(widened(norm), wanted, rtol=bound, atol=0, equal_nan=True)
    for param, grad, twin in zip(params, grads, twins, strict=True):
        assert param.grad is grad
        rtol = bound + torch.finfo(grad.dtype).eps / 2
        torch.testing.assert_close(widened(grad).to_dense(), twin.grad, rtol=rtol, atol=bound / 100, equal_nan=True)
    return norm


def test_the_norm_leaves_the_grads_alone(device):
    params = [*having(*(torch.tensor(x, device=device) for x in ([3.0, -4.0], [[12.0]]))), torch.ones(2, device=device)]
    norm = grad_norm(iter(params))
    assert (norm.item(), norm.shape, norm.dtype, norm.device) == (13, (), torch.float32, params[0].device)
    assert grad_norm(params[0]).item() == 5
    assert norm.item() == 13
    assert params[0].grad.tolist() == [3, -4]


def test_two_optimizers_that_share_a_norm_are_one_that_clips(place):
    params = new_params(place, shapes=[(3,), (5, 7), (2,)])
    twins = twins_of(params)
    whole = Pair("AdamW", twins, lr=0.1, eps=0.1, max_grad_norm=0.5)
    parts = [phi.optim.AdamW(each, lr=0.1, eps=0.1, max_grad_norm=0.5) for each in (params[:1], params[1:])]
    for _ in range(3):
        give_grads(params, twins)
        norm = grad_norm(params)
        with phi.trace() as trace:
            for part in parts:
                part.step(grad_norm=norm)
        assert [event.op for event in trace.events] == ["merged_adamw"] * 2
        whole.step(new_grads=False)
        assert [part.grad_norm.item() for part in parts] == pytest.approx([whole.norm.item()] * 2)
    whole.check()
    torch.testing.assert_close(params, twins)


FORMS = {
    "float": lambda x, _: x,
    "int": lambda x, _: int(x),
    "tensor": lambda x, device: torch.tensor(x, device=device),
    "host": lambda x, _: torch.tensor(x),
    "float64": lambda x, device: torch.tensor([x], dtype=torch.float64, device=device),
    "bfloat16": lambda x, device: torch.tensor(x, dtype=torch.bfloat16, device=device),
}


@pytest.mark.parametrize("form", [x if x in ("float", "tensor") else pytest.param(x, marks=slow) for x in FORMS])
def test_given_and_measured_norms_in_turn(place, form):
    (param,) = having(torch.tensor([3.0, 4.0], device=place))
    optimizer, moved = phi.optim.SGD([param], lr=1.0, max_grad_norm=2.0, skip_nonfinite=True), 0
    for given in (8.0, 4.0, 1.0, None, None, 16.0, None, *[math.inf, math.nan] * (form != "int"), 0.0):
        optimizer.step(grad_norm=None if given is None else FORMS[form](given, place))
        norm = 5 if given is None else given
        moved += min(2 / (norm + 1e-6), 1) if math.isfinite(norm) else 0
        assert param.tolist() == pytest.approx([-3 * moved, -4 * moved])
        assert optimizer.grad_norm.shape == ()
        assert optimizer.grad_norm.item() == pytest.approx(norm, nan_ok=True)


def test_a_given_norm_is_read_anew_each_step():
    (param,), norm = having(torch.ones(2)), torch.zeros(())
    optimizer = phi.optim.SGD([param], lr=1.0, max_grad_norm=1.0)
    for value in (2, 4, 8, 16):
        assert optimizer.step(lambda: 7, grad_norm=norm.fill_(value)) == 7
    assert param.tolist() == pytest.approx([-15 / 16] * 2)


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({}, 1.0),
        ({}, torch.tensor(1.0)),
        *(({"max_grad_norm": 1.0}, x) for x in (torch.ones(2), torch.ones(0), "1", torch.tensor(1j), -1.0)),
    ],
    ids=str,
)
def test_a_norm_that_cannot_be_used_is_refused(options, given):
    optimizer = train(phi.optim.AdamW(new_params("cpu", shapes=SHAPES), **options), range(2))
    before = everything_of(optimizer)
    with pytest.raises(phi.PhiError, match="grad_norm"):
        optimizer.step(grad_norm=given)
    assert_same(optimizer, before)


def test_the_signature_is_torchs():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]
        for function in (clip_grad_norm_, torch.nn.utils.clip_grad_norm_)
    )
    assert ours[: len(theirs)] == theirs


def test_clips(device):
    params = with_grads(device)
    norm = clips_as_torch(params, 0.5)
    assert (norm.shape, norm.dtype, norm.device) == ((), torch.float32, params[0].device)


@pytest.mark.parametrize("max_norm", [1000, math.inf])
def test_grads_within_the_bound_keep_their_bits(max_norm):
    params = with_grads()
    before = [param.grad.clone() for param in params]
    clips_as_torch(params, max_norm)
    assert all(same_bits(param.grad, grad) for param, grad in zip(params, before, strict=True))


@pytest.mark.parametrize("max_norm", [0, 1, -1.0, math.nan, torch.tensor(0.5)], ids=str)
def test_any_bound_that_torch_takes(max_norm):
    clips_as_torch(with_grads(), max_norm)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (y for y in [x]), lambda x: {0: x, 1: torch.ones(1)}.values()])
def test_a_tensor_or_any_iterable(form):
    (param,) = having(torch.tensor([3.0, 4.0]))
    assert clip_grad_norm_(form(param), 1.0).item() == 5
    assert param.grad.tolist() == pytest.approx([0.6, 0.8])


def test_nothing_to_clip():
    for params in ([], [torch.ones(2)], [torch.ones(2, dtype=torch.int8)], having(torch.ones(0))):
        for norm in (grad_norm(params), clip_grad_norm_(params, 1.0), clip_grad_norm_(params, 1.0, 1)):
            torch.testing.assert_close(norm, torch.tensor(0.0))
    with pytest.warns(UserWarning, match="empty generator"):
        assert clip_grad_norm_((x for x in ()), 1.0) == 0


@slow
@pytest.mark.parametrize(
    ("dtypes", "norm_dtype"),
    [
        ((torch.float64,), torch.float64),
        ((torch.bfloat16,), torch.float32),
        ((torch.float16, torch.float32, torch.bfloat16), torch.float32),
        ((torch.float32, torch.float64), torch.float64),
        ((torch.cfloat, torch.float32), torch.float32),
        ((torch.cdouble,), torch.float64),
    ],
    ids=str,
)
def test_dtypes(place, dtypes, norm_dtype):
    params = having(*(torch.randn(5, 7, dtype=dtype, device=place) for dtype in dtypes))
    assert grad_norm(params).dtype is clips_as_torch(params, 0.5).dtype is norm_dtype


@slow
def test_a_norm_beyond_float16():
    assert clips_as_torch(having(torch.full((4,), 60000, dtype=torch.float16)), 2.0).item() == pytest.approx(120000)


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x[1:, 1::2], id="gaps"),
        pytest.param(lambda x: x[1:].T, id="transposed"),
        pytest.param(lambda x: x.flatten()[3:20], id="unaligned"),
        pytest.param(lambda x: torch.view_as_complex(x[1:].view(-1, 2)).conj(), id="conjugate", marks=slow),
        pytest.param(lambda x: torch.view_as_complex(x[1:].view(-1, 2)).conj().imag, id="negated", marks=slow),
    ],
)
def test_a_view_is_clipped_where_it_lies(view):
    base = torch.randn(5, 8)
    twin = base.clone()
    clips_as_torch(having(view(base)), 0.5)
    torch.nn.utils.clip_grad_norm_(having(view(twin)), 0.5, foreach=False)
    torch.testing.assert_close(base, twin)


@pytest.mark.parametrize(
    "shared",
    [
        pytest.param(lambda x: having(x, x), id="one_grad"),
        pytest.param(lambda x: having(x) * 3, id="one_param"),
        pytest.param(lambda x: having(x, x.view(2, 4)), id="a_view"),
        pytest.param(lambda x: having(x[:3], x[3:]), id="a_bucket"),
        pytest.param(lambda x: having(x[::2], x[1::2]), id="interleaved"),
        pytest.param(lambda x: having(*x.view(2, 4).chunk(2, 1)), id="columns"),
    ],
)
def test_grads_that_share_memory(shared):
    ours, theirs = torch.arange(8.0), torch.arange(8.0)
    torch.testing.assert_close(clip_grad_norm_(shared(ours), 4), torch.nn.utils.clip_grad_norm_(shared(theirs), 4))
    torch.testing.assert_close(ours, theirs)


def test_grads_that_partly_overlap_are_refused():
    memory = torch.arange(8.0)
    with pytest.raises(phi.InvalidArgumentError, match="overlaps"):
        clip_grad_norm_(having(memory[:5], memory[3:]), 4)
    assert memory.tolist() == list(range(8))


def test_an_expanded_grad_is_refused_before_any_is_scaled():
    params = having(torch.ones(3), torch.ones(1).expand(6))
    assert grad_norm(params) == 3
    with pytest.raises((RuntimeError, phi.PhiError)):
        clip_grad_norm_(params, 1.0)
    assert grad_norm(params) == 3


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, 0, math.inf, "inf", -math.inf])
@pytest.mark.parametrize("foreach", [None, False, True])
def test_other_norms(norm_type, foreach):
    clips_as_torch(with_grads()[:3], 1e-4, norm_type, foreach=foreach)


@slow
def test_other_norms_of_half_grads():
    assert clips_as_torch(having(torch.full((4,), 60000, dtype=torch.float16)), 2.0, 1).dtype is torch.float32


@pytest.mark.parametrize("norm_type", [1, math.inf])
def test_other_norms_of_sparse_grads(norm_type):
    table = torch.nn.Embedding(6, 3, sparse=True)
    (table(torch.tensor([1, 4, 1])) * torch.randn(3, 3)).sum().backward()
    clips_as_torch([table.weight], 0.5, norm_type)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("norm_type", [2, math.inf])
@pytest.mark.parametrize("max_norm", [1.0, math.inf])
def test_nonfinite_grads(bad, norm_type, max_norm):
    params = having(torch.tensor([1.0, bad]), torch.ones(3))
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(params, max_norm, norm_type, error_if_nonfinite=True)
    assert params[1].grad.tolist() == [1, 1, 1]
    clips_as_torch(params, max_norm, norm_type)


def test_autograd_sees_the_write():
    (param,), weight = having(torch.tensor([3.0, 4.0])), torch.ones(2, requires_grad=True)
    loss = (weight * param.grad).sum()
    grad_norm(param)
    loss.backward(retain_graph=True)
    clip_grad_norm_(param, 1.0, error_if_nonfinite=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert param._version == 0


def test_grads_that_require_grad():
    params = having(torch.tensor([3.0, 4.0], requires_grad=True) * 1)
    assert not grad_norm(params).requires_grad
    assert not clips_as_torch(params, 1.0).requires_grad


def test_sparse_grads_count_each_row_once(place):
    table = torch.nn.Embedding(6, 3, sparse=True, device=place)
    (table(torch.tensor([1, 4, 1, 1], device=place)) * torch.randn(4, 3, device=place)).sum().backward()
    params = [table.weight, *having(torch.randn(3, device=place), torch.zeros(2, 3, device=place).to_sparse(1))]
    assert grad_norm(params).item() == pytest.approx(clips_as_torch(params, 0.5).item())
    assert grad_norm(params).item() == pytest.approx(0.5, rel=1e-5)
    assert table.weight.grad.is_sparse


def test_a_sparse_grad_with_expanded_values():
    table = torch.nn.Embedding(6, 3, sparse=True)
    (table.weight.grad,) = torch.autograd.grad(table(torch.tensor([1, 4, 1])).sum(), table.weight)
    clips_as_torch([table.weight], 0.5)


def test_sparse_grads_that_autograd_left_in_one_buffer():
    words, kinds = (torch.nn.Embedding(6, 3, sparse=True) for _ in range(2))
    ids, upstream = torch.tensor([1, 4, 1]), torch.ones(3, 3)
    (words(ids) + kinds(ids)).backward(upstream)
    clips_as_torch([words.weight, kinds.weight], 0.5)
    assert upstream.unique().tolist() == [1]


@pytest.mark.cuda
@pytest.mark.no_sanitizer("the sanitizer waits for the GPU")
def test_clipping_never_waits_for_the_gpu():
    params = with_grads("cuda")
    clips_as_torch(params, 2.0)
    torch.cuda._sleep(2_000_000_000)
    norms = [clip_grad_norm_(params, 0.5), grad_norm(params)]
    assert not torch.cuda.current_stream().query()
    assert [norm.item() for norm in norms] == pytest.approx([2.0, 0.5], rel=1e-5)
