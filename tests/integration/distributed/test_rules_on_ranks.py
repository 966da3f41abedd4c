"""The rules that need more than a shard, the rest of the family, and the norm on its own, on two ranks."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import phi
from phi import functor as fn
from tests.integration.sharded_model import GivenGrads, cpu_mesh, random_grads, sharded, take_step
from tests.integration.training import assert_close, snapshot
from tests.optim_support import assert_same

STEPS = 3
ROWS, COLUMNS = Shard(0), Shard(1)


class Weights(nn.Module):
    """Its grads are given."""

    def __init__(self, values):
        super().__init__()
        for index, value in enumerate(values):
            self.register_parameter(str(index), nn.Parameter(value.clone()))

    def forward(self, grads):
        return sum((getattr(self, str(index)) * grad).sum() for index, grad in enumerate(grads))


def random_run(shapes, steps=STEPS):
    """The params' first values, and their grads in each step."""
    generator = torch.Generator().manual_seed(0)
    values, *all_grads = ([torch.randn(shape, generator=generator) for shape in shapes] for _ in range(1 + steps))
    return values, all_grads


def train(make_optimizer, values, all_grads, placement=None):
    """The final tensors. `placement` is a DTensor's, or "FSDP2", or None for whole params."""

    def placed(tensor):
        return tensor.clone() if placement is None else distribute_tensor(tensor, cpu_mesh(), [placement])

    model = fully_shard(Weights(values), mesh=cpu_mesh()) if placement == "FSDP2" else Weights(map(placed, values))
    optimizer = make_optimizer(list(model.parameters()))
    for grads in all_grads:
        if placement == "FSDP2":
            optimizer.zero_grad()
            model(grads).backward()
        else:
            for param, grad in zip(model.parameters(), grads, strict=True):
                param.grad = None if grad is None else placed(grad)
        optimizer.step()
    return snapshot(model, optimizer)


def params_in(tensors):
    return {name: tensor for name, tensor in tensors.items() if "/" not in name}


def clipped(all_grads, limit):
    def scale(grads):
        return min(1, limit / (math.sqrt(sum(grad.double().square().sum() for grad in grads)) + 1e-6))

    return [[grad * scale(grads) for grad in grads] for grads in all_grads]


MUON = {"lr": 0.1, "weight_decay": 0.1}


def with_torchs_muon(values, all_grads, **settings):
    """The final params. torch takes only matrices, so each one is a param of its own."""

    def matrices_of(tensor):
        return list(tensor) if tensor.ndim == 3 else [tensor.flatten(1)]

    params = [value.clone() for value in values]
    matrices = [matrices_of(param) for param in params]
    optimizer = torch.optim.Muon([matrix for each in matrices for matrix in each], **MUON | settings)
    for grads in all_grads:
        for each, grad in zip(matrices, grads, strict=True):
            for index, matrix in enumerate(each):
                matrix.grad = None if grad is None else matrices_of(grad)[index].clone()
        optimizer.step()
    return {str(index): param for index, param in enumerate(params)}


def assert_same_updates(tensors, expected, values):
    """To within the roundings of an iteration in bfloat16."""
    actual, expected = ({name: x[name] - values[int(name)] for name in expected} for x in (tensors, expected))
    assert_close(actual, expected, 0.03)


def check_muon(on_two_ranks, values, all_grads, placement, **settings):
    make_optimizer = partial(phi.optim.Muon, **MUON | settings)
    alone = train(make_optimizer, values, all_grads)
    for tensors in on_two_ranks(train, make_optimizer, values, all_grads, placement):
        assert_close(tensors, alone)
        assert_same_updates(tensors, with_torchs_muon(values, all_grads, **settings), values)


@pytest.mark.parametrize("shape", [(4, 6), (5, 6)], ids=str)
def test_muon_with_a_grad_of_ones(on_two_ranks, shape):
    """A rank that orthogonalised its own rows would take a step about 1.4 times as long."""
    check_muon(on_two_ranks, [torch.zeros(shape)], [[torch.ones(shape)]], "FSDP2", lr=1)


MUON_SHAPES = {
    "one": [(4, 6)],
    "three of a shape": [(4, 6)] * 3,
    "uneven": [(5, 7), (7, 5), (5, 7)],
    "empty shards": [(1, 6), (6, 1), (1, 6), (1, 1)],
    "experts": [(3, 5, 6), (1, 6, 4), (3, 5, 6)],
    "4-D": [(5, 3, 2, 2), (1, 1, 3, 3)],
}


@pytest.mark.parametrize("placement", ["FSDP2", COLUMNS, Replicate()], ids=str)
@pytest.mark.parametrize("shapes", MUON_SHAPES)
def test_muon_takes_each_matrix_whole(on_two_ranks, shapes, placement):
    check_muon(on_two_ranks, *random_run(MUON_SHAPES[shapes]), placement)


def test_muon_with_the_last_dimension_sharded(on_two_ranks):
    check_muon(on_two_ranks, *random_run([(3, 4, 5), (4, 2, 3, 2)]), Shard(2))


def test_muon_scales_by_the_whole_shape(on_two_ranks):
    check_muon(on_two_ranks, *random_run([(9, 4), (1, 4)]), ROWS, adjust_lr_fn="match_rms_adamw", nesterov=False)


def test_muon_with_missing_grads(on_two_ranks):
    values, all_grads = random_run([(5, 6)] * 3 + [(1, 6)], steps=4)
    all_grads[0][1] = all_grads[2][0] = all_grads[2][3] = None
    all_grads[3][:3] = [None] * 3
    check_muon(on_two_ranks, values, all_grads, ROWS)


def muon_and_adamw(params, **options):
    return phi.optim.Muon([{"params": params[:2]}, {"params": params[2:], "use_muon": False}], **MUON, **options)


@pytest.mark.parametrize("limit", [None, 2.0])
def test_muon_with_a_group_for_adamw(on_two_ranks, limit):
    values, all_grads = random_run([(5, 6), (1, 6), (5, 6), (3,), (1,)])
    all_grads[1] = [grad / 10 for grad in all_grads[1]]  # below the limit, where the others are above it
    seen = clipped(all_grads, limit or math.inf)
    of_muon = with_torchs_muon(values[:2], [grads[:2] for grads in seen])
    of_adamw = train(lambda params: torch.optim.AdamW(params[2:], **MUON), values, seen)
    of_adamw = {name: tensor for name, tensor in of_adamw.items() if int(name[0]) >= 2}
    make_optimizer = partial(muon_and_adamw, max_grad_norm=limit)
    for tensors in on_two_ranks(train, make_optimizer, values, all_grads, "FSDP2"):
        assert_close({name: tensors[name] for name in of_adamw}, of_adamw)
        assert_same_updates(tensors, of_muon, values)


def lamb_by_hand(param, grads):
    mean = squares = 0
    for step, grad in enumerate(grads, 1):
        mean, squares = 0.9 * mean + 0.1 * grad, 0.999 * squares + 0.001 * grad**2
        update = mean / (1 - 0.9**step) / ((squares / (1 - 0.999**step)).sqrt() + 1e-6) + 0.01 * param
        param = param - 0.1 * param.norm() / update.norm() * update
    return param


@phi.optimizer
def Levelled(param, grad, *, lr=0.1):
    """A step that depends on three reductions, and one more of what they give."""
    centred = (grad - fn.mean(grad)) / (1 + fn.amax(grad) - fn.amin(grad))
    return {"param": param - lr * (centred + fn.amax(param * centred) + fn.amin(grad) + 2 * fn.amax(grad))}


def levelled(params):
    return Levelled(params)


def levelled_by_hand(param, grads):
    for grad in grads:
        centred = (grad - grad.mean()) / (1 + grad.max() - grad.min())
        param = param - 0.1 * (centred + (param * centred).max() + grad.min() + 2 * grad.max())
    return param


@pytest.mark.parametrize("placement", ["FSDP2", COLUMNS, Replicate()], ids=str)
@pytest.mark.parametrize(
    ("make_optimizer", "by_hand"),
    [(partial(phi.optim.Lamb, lr=0.1), lamb_by_hand), (levelled, levelled_by_hand)],
    ids=["Lamb", "a user's"],
)
def test_reductions_cover_the_whole_param(on_two_ranks, make_optimizer, by_hand, placement):
    values, all_grads = random_run([(5, 3), (1, 3), (4, 1), (1, 1), (6, 700)])
    # An empty shard must not count as a 0 in the largest or the smallest element.
    all_grads[0], all_grads[1] = [grad.abs() for grad in all_grads[0]], [-grad.abs() for grad in all_grads[1]]
    expected = {
        str(index): by_hand(value.double(), [grads[index].double() for grads in all_grads]).float()
        for index, value in enumerate(values)
    }
    for tensors in on_two_ranks(train, make_optimizer, values, all_grads, placement):
        assert_close(params_in(tensors), expected)


@pytest.mark.parametrize("make_optimizer", [partial(phi.optim.Lamb, lr=0.1), levelled], ids=["Lamb", "a user's"])
def test_reductions_where_a_rank_has_no_element_at_all(on_two_ranks, make_optimizer):
    run = random_run([(1, 5)])
    by_hand = levelled_by_hand if make_optimizer is levelled else lamb_by_hand
    for tensors in on_two_ranks(train, make_optimizer, *run, ROWS):
        assert_close(params_in(tensors), {"0": by_hand(run[0][0], [grads[0] for grads in run[1]])})


def test_lamb_clips_by_the_whole_norm(on_two_ranks):
    values, all_grads = random_run([(5, 3), (1, 3)])
    all_grads[1] = [grad / 10 for grad in all_grads[1]]
    by_param = zip(values, zip(*clipped(all_grads, 1), strict=True), strict=True)
    expected = {str(index): lamb_by_hand(*each) for index, each in enumerate(by_param)}
    for tensors in on_two_ranks(train, partial(phi.optim.Lamb, lr=0.1, max_grad_norm=1), values, all_grads, "FSDP2"):
        assert_close(params_in(tensors), expected)


GRADS, HALFWAY = random_grads(6), 3
FAMILY = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "NAdam": {"lr": 0.1, "weight_decay": 0.1},
}


def checkpoint_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def finish(model, optimizer, all_grads):
    for grads in all_grads:
        take_step(model, optimizer, grads)
    return snapshot(model, optimizer)


def unbroken_and_resumed(name, folder):
    model = sharded(GivenGrads())
    optimizer = getattr(phi.optim, name)(model.parameters(), **FAMILY[name])
    finish(model, optimizer, GRADS[:HALFWAY])
    dcp.save(checkpoint_of(model, optimizer), checkpoint_id=folder)
    unbroken = finish(model, optimizer, GRADS[HALFWAY:])

    model = sharded(GivenGrads(seed=1))  # with other weights and another rate, which the checkpoint must replace
    optimizer = getattr(phi.optim, name)(model.parameters(), **FAMILY[name] | {"lr": 0.5})
    checkpoint = checkpoint_of(model, optimizer)
    dcp.load(checkpoint, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"])
    return unbroken, finish(model, optimizer, GRADS[HALFWAY:])


@pytest.mark.parametrize("name", FAMILY)
def test_the_family_steps_shards_and_resumes(on_two_ranks, name, tmp_path):
    model = GivenGrads()
    expected = finish(model, getattr(torch.optim, name)(model.parameters(), **FAMILY[name], foreach=False), GRADS)
    for unbroken, resumed in on_two_ranks(unbroken_and_resumed, name, tmp_path):
        assert_close({key: unbroken[key] for key in expected}, expected)
        assert_same(resumed, unbroken)


def under_fsdp1(values, use_orig_params):
    return FullyShardedDataParallel(Weights(values), device_id=torch.device("cpu"), use_orig_params=use_orig_params)


def refusal_under_fsdp1(name, use_orig_params):
    values, (grads,) = random_run([(4, 6), (5, 6)], steps=1)
    model = under_fsdp1(values, use_orig_params)
    model(grads).backward()
    before, optimizer = [param.detach().clone() for param in model.parameters()], None
    try:
        optimizer = getattr(phi.optim, name)(model.parameters(), lr=1)
        optimizer.step()
    except phi.PhiError as error:
        has_moved = not all(map(torch.equal, model.parameters(), before))
        return str(error), has_moved or bool(optimizer and any(optimizer.state.values()))
    return "no error", True


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("name", ["Muon", "Lamb"])
def test_fsdp1_is_refused_where_a_param_is_needed_whole(on_two_ranks, name, use_orig_params):
    for message, has_changed in on_two_ranks(refusal_under_fsdp1, name, use_orig_params):
        assert [word for word in (name, "FSDP1", "flatten", "fully_shard") if word not in message] == [], message
        assert not has_changed


def norms_and_clipped_grads(spread, values, grads, limit):
    """The norm from both functions, and this rank's grads before and after."""
    options = {}
    if spread == "FSDP2":
        model = fully_shard(Weights(values), mesh=cpu_mesh())
    elif spread.startswith("FSDP1"):
        model = under_fsdp1(values, use_orig_params=spread != "FSDP1")
    else:  # as the stages of a pipeline
        values, grads = (each[dist.get_rank() :: 2] for each in (values, grads))
        model, options = Weights(values), {"norm_group": cpu_mesh() if spread == "mesh" else dist.group.WORLD}
    model(grads).backward()

    def local_grads():
        present = [param.grad for param in model.parameters() if param.grad is not None]
        return torch.cat([(grad.to_local() if spread == "FSDP2" else grad).flatten() for grad in present])

    before, norm = local_grads(), phi.optim.grad_norm(model.parameters(), **options)
    return norm, phi.optim.clip_grad_norm_(model.parameters(), limit, **options), before, local_grads()


@pytest.mark.parametrize("limit", [1, 100])
@pytest.mark.parametrize("spread", ["FSDP2", "FSDP1", "FSDP1 with the original params", "group", "mesh"])
def test_the_norm_and_clipping_on_their_own(on_two_ranks, spread, limit):
    values, (grads,) = random_run([(5, 3), (1, 3), (4,)], steps=1)
    expected = torch.cat([grad.flatten() for grad in grads]).double().norm().float()
    for *norms, before, after in on_two_ranks(norms_and_clipped_grads, spread, values, grads, limit):
        assert [type(norm) for norm in norms] == [torch.Tensor] * 2
        torch.testing.assert_close(norms, [expected] * 2)
        torch.testing.assert_close(after, before * min(1, limit / expected))
