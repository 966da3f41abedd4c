"""FSDP2 on two ranks, against torch in one process (NVIDIA/TransformerEngine#2424)."""

from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard

import phi
from tests.integration.sharded_model import SHAPES, GivenGrads, random_grads, sharded, take_step
from tests.integration.training import SETTINGS, assert_close, snapshot, torch_optimizer
from tests.optim_support import NAMES, assert_same

STEPS = 8  # RAdam rectifies from the sixth


def train_sharded(make_optimizer, all_grads, dtype=torch.float32):
    """The tensors and the norm after each step."""
    model = sharded(GivenGrads(dtype))
    optimizer = make_optimizer(model.parameters(), **SETTINGS)
    tensors, norms = [], []
    for grads in all_grads:
        take_step(model, optimizer, grads)
        tensors.append(snapshot(model, optimizer))
        norms.append(None if optimizer.grad_norm is None else optimizer.grad_norm.item())
    return tensors, norms


def train_alone(all_grads, name="AdamW", max_grad_norm=torch.inf, rounded_to=torch.float32):
    """The final tensors, and the norm at each step."""
    model = GivenGrads(rounded_to).float()
    optimizer = torch_optimizer(name)(model.parameters(), **SETTINGS)
    norms = []
    clip = partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()), max_grad_norm)
    optimizer.register_step_pre_hook(lambda *_: norms.append(clip().item()))
    for grads in all_grads:
        take_step(model, optimizer, grads)
    return snapshot(model, optimizer), norms


def placement(tensor):
    if isinstance(tensor, DTensor):
        return tensor.placements, tensor.to_local().shape
    return None, tensor.shape


def placements_after_a_step():
    model = sharded(GivenGrads(torch.bfloat16))
    optimizer = phi.optim.AdamW(model.parameters(), amsgrad=True, master_weights=True)
    take_step(model, optimizer, *random_grads(1))
    return {
        name: {key: placement(tensor) for key, tensor in {"param": param, **optimizer.state[param]}.items()}
        for name, param in model.named_parameters()
    }


def test_state_is_placed_like_its_param(on_two_ranks):
    rows_by_rank = [{"uneven": 3, "single_row": 1}, {"uneven": 2, "single_row": 0}]
    like_param = ("param", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "master_param")
    for placements, rows in zip(on_two_ranks(placements_after_a_step), rows_by_rank, strict=True):
        for name, shape in SHAPES.items():
            expected = ((Shard(0),), (rows[name], 3)) if name in rows else (None, shape)
            assert placements[name] == {**dict.fromkeys(like_param, expected), "step": (None, ())}


@pytest.mark.parametrize("name", NAMES)
def test_shards_equal_one_process(on_two_ranks, name):
    grads = random_grads(STEPS)
    expected, _ = train_alone(grads, name)
    for tensors, _ in on_two_ranks(train_sharded, getattr(phi.optim, name), grads):
        assert_close(tensors[-1], expected)


def test_clipping_takes_the_norm_across_shards(on_two_ranks):
    grads, limit = random_grads(STEPS), 5.5
    expected, expected_norms = train_alone(grads, max_grad_norm=limit)
    assert min(expected_norms) < limit < max(expected_norms)
    first, second = on_two_ranks(train_sharded, partial(phi.optim.AdamW, max_grad_norm=limit), grads)
    (tensors, norms), (other_tensors, other_norms) = first, second
    assert norms == other_norms == pytest.approx(expected_norms, rel=1e-6)
    assert_same(tensors[-1], other_tensors[-1])
    assert_close(tensors[-1], expected)


@pytest.mark.parametrize(("name", "row"), [("uneven", 4), ("single_row", 0)], ids=["on rank 1", "on rank 0"])
def test_an_inf_in_one_shard_skips_the_step_on_both_ranks(on_two_ranks, name, row):
    grads = random_grads(STEPS)
    grads[2][name][row, 1] = torch.inf
    expected, _ = train_alone(grads[:2] + grads[3:])
    for tensors, norms in on_two_ranks(train_sharded, partial(phi.optim.AdamW, skip_nonfinite=True), grads):
        assert norms[2] == torch.inf
        assert_same(tensors[2], tensors[1])
        assert_close(tensors[-1], expected)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize("missing", [["uneven"], ["single_row"], ["plain"], ["uneven", "single_row"]], ids="+".join)
def test_params_without_a_grad_sit_the_step_out(on_two_ranks, missing, max_grad_norm):
    """Without "uneven", rank 1 has no sharded element to step, but must still take part in the norm."""
    grads = random_grads(STEPS)
    for step in (0, 3):
        grads[step] = {name: grad for name, grad in grads[step].items() if name not in missing}
    expected, _ = train_alone(grads, max_grad_norm=max_grad_norm or torch.inf)
    for tensors, _ in on_two_ranks(train_sharded, partial(phi.optim.AdamW, max_grad_norm=max_grad_norm), grads):
        assert tensors[-1][f"{missing[0]}/step"] == STEPS - 2
        assert_close(tensors[-1], expected)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_master_weights_follow_float32_training(on_two_ranks, max_grad_norm):
    grads = random_grads(STEPS)
    expected, _ = train_alone(grads, max_grad_norm=max_grad_norm or torch.inf, rounded_to=torch.bfloat16)
    make_optimizer = partial(phi.optim.AdamW, master_weights=True, max_grad_norm=max_grad_norm)
    for (*_, tensors), _ in on_two_ranks(train_sharded, make_optimizer, grads, torch.bfloat16):
        masters = {name: tensors.pop(f"{name}/master_param") for name in SHAPES}
        assert_close(tensors | masters, expected)
        assert_same({name: tensors[name] for name in SHAPES}, {name: masters[name].bfloat16() for name in SHAPES})
