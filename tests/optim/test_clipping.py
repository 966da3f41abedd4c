"""`max_grad_norm` and `skip_nonfinite`."""

import math
from unittest import mock

import pytest
import torch

import phi
from tests.optim_support import NAMES, Pair, assert_same, everything_of, give_grads, new_params, train


@pytest.mark.parametrize("max_norm", [0.5, 1e4, math.inf])
@pytest.mark.parametrize("name", NAMES)
def test_clips_across_groups_as_torch_does(device, name, max_norm):
    first, second = new_params(device), new_params(device, shapes=[(70,)])
    # Beside a large eps, the step depends on the size of the grads.
    pair = Pair(name, first, {"params": second, "lr": 0.1}, eps=0.1, weight_decay=0.1, max_grad_norm=max_norm)
    for _ in range(2):
        give_grads(first + second)
        grads = [param.grad.clone() for param in first + second]
        pair.step(new_grads=False).check()
        assert all(map(torch.equal, grads, (param.grad for param in first + second))), "the grads are not rewritten"
        norm = pair.ours.grad_norm
        assert (norm.shape, norm.dtype, norm.device.type) == ((), torch.float32, device)
        assert norm.item() == pytest.approx(pair.norm.item(), rel=1e-6)


def test_each_step_has_its_own_norm():
    optimizer = phi.optim.AdamW(new_params("cpu"), max_grad_norm=1.0)
    assert optimizer.grad_norm is None
    optimizer.step()
    norms = [optimizer.grad_norm, *(train(optimizer, [seed]).grad_norm for seed in (1, 2))]
    assert norms[0] == 0 < norms[1] != norms[2]
    with pytest.raises(ValueError, match="None not to clip"):
        optimizer.max_grad_norm = 0
    optimizer.max_grad_norm = None
    assert train(optimizer, [3]).grad_norm is None


def test_half_grads_do_not_overflow(device):
    params = new_params(device, torch.float16, [(5000,)])
    params[0].grad = torch.full_like(params[0], 6e4)
    pair = Pair("AdamW", params, max_grad_norm=1.0, master_weights=True).step(new_grads=False)
    pair.check()
    assert pair.ours.grad_norm.item() == pytest.approx(6e4 * 5000**0.5, rel=1e-6)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_skips_a_step_that_is_not_finite(device, bad, max_norm):
    first, second = new_params(device), new_params(device, torch.bfloat16, [(9,)])
    options = {"max_grad_norm": max_norm, "skip_nonfinite": True, "master_weights": True, "amsgrad": True}
    pair = Pair("AdamW", first, second, **options).step()
    before = everything_of(pair.ours)
    second[0].grad[4] = bad
    pair.ours.step()
    assert not pair.ours.grad_norm.isfinite()
    assert_same(pair.ours, before)
    pair.step().check()


def test_without_skipping_a_nan_spreads_as_in_torch(device):
    params = new_params(device, shapes=[(3,), (4,)])
    give_grads(params)
    params[0].grad[0] = math.nan
    phi.optim.AdamW(params, max_grad_norm=1.0).step()
    assert all(param.isnan().all() for param in params)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [3e19, 1.6e38, 1e-30])
@pytest.mark.parametrize("step", [1, 2], ids=["flat", "with gaps"])
def test_grads_whose_squares_float32_cannot_hold(device, dtype, size, step):
    param = torch.ones(4, dtype=dtype, device=device)
    param.grad = torch.full((4 * step,), size, dtype=dtype, device=device)[::step]
    optimizer = phi.optim.AdamW([param], lr=0.1, weight_decay=0, max_grad_norm=1, skip_nonfinite=True)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(2 * param.grad[0].item(), rel=1e-6, abs=0)
    assert param.tolist() == pytest.approx([0.9 if size > 1 else 1] * 4, rel=torch.finfo(dtype).eps)


def test_an_option_can_be_patched_for_a_while():
    optimizer = phi.optim.AdamW(new_params("cpu"), max_grad_norm=1.0)
    with mock.patch.object(optimizer, "max_grad_norm", None):
        assert train(optimizer, [0]).grad_norm is None
    assert train(optimizer, [1]).grad_norm > optimizer.max_grad_norm == 1
