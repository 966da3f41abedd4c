"""Small state and `in_backward` under FSDP2, and their checkpoints on other numbers of ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import phi
from tests.integration.sharded_model import cpu_mesh
from tests.integration.training import snapshot
from tests.optim_support import assert_same
from tests.small_support import SMALL

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SHAPES = [(8, 768), (33, 257), (1, 5000), (4, 40, 32), (5000,)]


class Weight(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape).bfloat16())

    def forward(self, total):
        """Its grad is in eighths, so that the ranks' average is exact."""
        return total + (self.weight * torch.randint(-16, 17, self.weight.shape) / 8).sum()


def build(name="AdamW", seed=0, shapes=SHAPES, **options):
    """The three-dimensional param is sharded along its last dimension."""
    torch.manual_seed(seed)
    model = nn.Sequential(*map(Weight, shapes))
    for module in (*model, model) if dist.is_initialized() else ():
        fully_shard(module, mesh=cpu_mesh(), shard_placement_fn=lambda param: Shard(2 * (param.ndim == 3)))
    return model, getattr(phi.optim, name)(model.parameters(), lr=0.01, **(options or SMALL))


def train(model, optimizer, steps, in_backward=False):
    for step in steps:
        torch.manual_seed(step)
        if in_backward:
            with optimizer.in_backward():
                model(torch.zeros(())).backward()
            assert all(param.grad is None for param in model.parameters())
        else:
            model(torch.zeros(())).backward()
            optimizer.step(), optimizer.zero_grad()
    return snapshot(model, optimizer)


def trained(in_backward=False, **options):
    return train(*build(**options), range(3), in_backward)


@pytest.mark.parametrize("in_backward", [False, True])
def test_two_ranks_have_the_bits_of_one_process(on_two_ranks, in_backward):
    wanted = trained()
    assert sum("exp_avg_codes" in key for key in wanted) == 4
    for got in on_two_ranks(trained, in_backward):
        assert_same(got, wanted)


@pytest.mark.parametrize("options", [{"max_grad_norm": 1.0}, {"name": "Lamb", "in_backward": True}])
def test_sums_across_the_ranks(on_two_ranks, options):
    wanted = trained(**options, **SMALL)
    for got in on_two_ranks(trained, **options, **SMALL):
        assert got.keys() == wanted.keys()
        assert all(torch.isclose(got[key].float(), wanted[key].float()).float().mean() > 0.99 for key in got)


def test_vectors_and_shards_that_would_cut_blocks_keep_floats(on_two_ranks):
    wanted = trained(shapes=[(8256,), (8, 32, 48)], master_weights="compact")
    for got in on_two_ranks(trained, shapes=[(8256,), (8, 32, 48)]):
        assert_same(got, wanted)


def checkpoint_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save_halfway(folder):
    train(*(run := build()), range(3))
    dcp.save(checkpoint_of(*run), checkpoint_id=folder)
    return train(*run, range(3, 6))


def resume(folder, **options):
    checkpoint = checkpoint_of(*(run := build(seed=1, **options)))
    dcp.load(checkpoint, checkpoint_id=folder)
    set_state_dict(*run, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"])
    return train(*run, range(3, 6))


@pytest.mark.parametrize("savers", [1, 2])
def test_any_number_of_ranks_resumes_bit_for_bit(on_two_ranks, savers, tmp_path):
    unbroken = on_two_ranks(save_halfway, tmp_path)[0] if savers == 2 else save_halfway(tmp_path)
    for resumed in (*on_two_ranks(resume, tmp_path), resume(tmp_path)):
        assert_same(resumed, unbroken)


def test_codes_are_never_read_as_floats(tmp_path):
    save_halfway(tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Missing key .*exp_avg"):
        resume(tmp_path, master_weights=True)


FLOATS = {"master_weights": True, "moment_dtype": torch.float32}
WITH_A_LONG_VECTOR = [(33, 257), (8200,)]


def load_whole(checkpoint, options):
    run, whole = build(seed=1, shapes=WITH_A_LONG_VECTOR, **options), StateDictOptions(full_state_dict=True)
    set_state_dict(*run, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"], options=whole)
    return train(*run, [3])


@pytest.mark.parametrize("loaded_as", [SMALL, FLOATS], ids=["small", "floats"])
@pytest.mark.parametrize("saved_as", [SMALL, FLOATS], ids=["small", "floats"])
def test_a_full_state_dict_loads_into_any_form(on_two_ranks, saved_as, loaded_as):
    train(*(run := build(shapes=WITH_A_LONG_VECTOR, **saved_as)), range(3))
    checkpoint = copy.deepcopy(checkpoint_of(*run))
    unbroken = train(*run, [3])
    for got in (*on_two_ranks(load_whole, checkpoint, loaded_as), load_whole(checkpoint, loaded_as)):
        assert any("exp_avg_codes" in key for key in got) == (loaded_as is SMALL)
        for key in got.keys() & unbroken.keys():
            assert got[key].dtype is not torch.bfloat16 or (got[key] != unbroken[key]).float().mean() < 0.1


def in_another_form():
    """By way of a checkpoint, and by a change of the group."""
    train(*(run := build(master_weights=True)), range(2))
    small = phi.optim.AdamW(run[0].parameters(), **SMALL)
    small.load_state_dict(run[1].state_dict())
    coded = train(run[0], small, [2])
    small.param_groups[0].update(moment_dtype=None, master_weights=True)
    return coded, train(run[0], small, [3])


def test_shards_change_their_form(on_two_ranks):
    wanted = in_another_form()
    for got in on_two_ranks(in_another_form):
        assert_same(got[0], wanted[0]), assert_same(got[1], wanted[1])


def enter_under_ddp():
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    with pytest.raises(phi.UnsupportedError) as caught, phi.optim.SGD(model.parameters()).in_backward():
        pytest.fail("entered")
    return str(caught.value)


def test_plain_params_on_several_ranks_are_refused_on_entry(on_two_ranks):
    assert all("plain params before their grads are reduced" in message for message in on_two_ranks(enter_under_ddp))
