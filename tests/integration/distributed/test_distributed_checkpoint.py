"""`torch.distributed.checkpoint`, on a model that FSDP2 shards over two ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import phi
from tests.integration.sharded_model import GivenGrads, random_grads, sharded, take_step
from tests.integration.training import SETTINGS, assert_close, snapshot, torch_optimizer
from tests.optim_support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

GRADS, HALFWAY = random_grads(8), 4
MODES = {
    "plain": (phi.optim.AdamW, torch.float32),
    "master_weights": (partial(phi.optim.AdamW, master_weights=True), torch.bfloat16),
    "stochastic_rounding": (partial(phi.optim.AdamW, stochastic_rounding=True), torch.bfloat16),
    "torch": (torch_optimizer(), torch.float32),
}
PHI_MODES = [mode for mode in MODES if mode != "torch"]


def build(mode, seed, **settings):
    make_optimizer, dtype = MODES[mode]
    model = sharded(GivenGrads(dtype, seed)) if dist.is_initialized() else GivenGrads(dtype, seed)
    return model, make_optimizer(model.parameters(), **settings)


def checkpoint_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def finish(model, optimizer):
    """The tensors now, halfway, and at the end."""
    halfway = snapshot(model, optimizer)
    for grads in GRADS[HALFWAY:]:
        take_step(model, optimizer, grads)
    return halfway, snapshot(model, optimizer)


def save_halfway(mode, folder):
    model, optimizer = build(mode, seed=0, **SETTINGS)
    for grads in GRADS[:HALFWAY]:
        take_step(model, optimizer, grads)
    dcp.save(checkpoint_of(model, optimizer), checkpoint_id=folder)
    return finish(model, optimizer)


def resume(mode, folder):
    model, optimizer = build(mode, seed=1)  # with other weights and another rate, which the checkpoint must replace
    checkpoint = checkpoint_of(model, optimizer)
    dcp.load(checkpoint, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"])
    return finish(model, optimizer)


@pytest.mark.parametrize("mode", PHI_MODES)
def test_a_resumed_run_equals_an_unbroken_one(on_two_ranks, mode, tmp_path):
    (saved, unbroken), _ = on_two_ranks(save_halfway, mode, tmp_path)
    for loaded, resumed in on_two_ranks(resume, mode, tmp_path):
        assert_same(loaded, saved)
        assert_same(resumed, unbroken)


@pytest.mark.parametrize(("saver", "loader"), [("plain", "torch"), ("torch", "plain")], ids=["to torch", "from torch"])
def test_checkpoints_load_both_ways(on_two_ranks, saver, loader, tmp_path):
    (saved, unbroken), _ = on_two_ranks(save_halfway, saver, tmp_path)
    for loaded, resumed in on_two_ranks(resume, loader, tmp_path):
        assert_same(loaded, saved)
        assert_close(resumed, unbroken)


@pytest.mark.parametrize("mode", PHI_MODES)
def test_one_process_resumes_from_two_ranks(on_two_ranks, mode, tmp_path):
    (saved, unbroken), _ = on_two_ranks(save_halfway, mode, tmp_path)
    loaded, resumed = resume(mode, tmp_path)
    assert_same(loaded, saved)
    if mode == "stochastic_rounding":  # an element's random bits depend on its place in its shard
        assert_close(resumed, unbroken, (len(GRADS) - HALFWAY) * torch.finfo(torch.bfloat16).eps)
    else:
        assert_same(resumed, unbroken)


def test_an_empty_group(tmp_path):
    def build_with(rate):
        model = GivenGrads(torch.float32, 0)
        return model, phi.optim.AdamW([{"params": []}, {"params": model.parameters()}], lr=rate)

    model, optimizer = build_with(0.5)
    take_step(model, optimizer, GRADS[0])
    dcp.save(checkpoint_of(model, optimizer), checkpoint_id=tmp_path)
    checkpoint = checkpoint_of(*(resumed := build_with(0.1)))
    dcp.load(checkpoint, checkpoint_id=tmp_path)
    set_state_dict(*resumed, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"])
    assert_same(finish(*resumed)[1], finish(model, optimizer)[1])


def test_masters_are_added_after_loading_a_checkpoint_without_them(tmp_path):
    model = GivenGrads(torch.bfloat16, 0)
    take_step(model, optimizer := torch.optim.AdamW(model.parameters(), **SETTINGS), GRADS[0])
    dcp.save(checkpoint_of(model, optimizer), checkpoint_id=tmp_path)
    direct = phi.optim.AdamW(model.parameters(), master_weights=True)
    direct.load_state_dict(optimizer.state_dict())

    other = GivenGrads(torch.bfloat16, 1)
    checkpoint = checkpoint_of(other, resumed := phi.optim.AdamW(other.parameters()))
    dcp.load(checkpoint, checkpoint_id=tmp_path)
    set_state_dict(other, resumed, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"])
    for group in resumed.param_groups:
        group["master_weights"] = True
    assert_same(finish(other, resumed)[1], finish(model, direct)[1])
