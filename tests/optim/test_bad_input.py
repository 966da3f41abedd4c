"""What torch refuses, phi refuses, and before any param has moved."""

import math

import pytest
import torch

import phi
from tests.optim_support import NAMES, assert_same, everything_of, give_grads, new_params, train

ONE = torch.nn.Parameter(torch.ones(1))
REFUSED = [
    *({name: -1.0} for name in ("lr", "eps", "weight_decay")),
    {"lr": math.nan},
    {"lr": "0.1"},
    {"lr": torch.ones(2)},
    {"betas": (1.0, 0.9)},
    {"betas": (0.9, -0.1)},
    {"betas": (0.9,)},
    {"momentum": 0.9},
    {"params": []},
    {"params": ONE},
    {"params": [1.0]},
    {"params": [ONE * 2]},
    {"params": [{"params": {ONE}}]},
    {"params": [{"params": [ONE]}, {"params": [ONE]}]},
]
ONLY_ADAMS = [{"fused": True, "foreach": True}, {"lr": torch.ones(1), "foreach": True}, {"betas": (0, 0.9)}]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [(name, each) for name in NAMES for each in REFUSED + ONLY_ADAMS * (name != "RAdam")],
    ids=str,
)
def test_the_same_exception_as_torchs(name, arguments):
    with pytest.raises((ValueError, TypeError, RuntimeError, IndexError)) as theirs:
        getattr(torch.optim, name)(**{"params": [ONE], **arguments})
    with pytest.raises(theirs.type):
        getattr(phi.optim, name)(**{"params": [ONE], **arguments})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("switch", ["foreach", "fused", "capturable"])
def test_torchs_switches_change_nothing(name, switch):
    runs = []
    for options in ({}, {switch: True}):
        torch.manual_seed(0)
        runs.append(train(getattr(phi.optim, name)(new_params("cpu"), **options), range(2)))
    assert_same(*runs)
    assert not getattr(runs[1], "_step_supports_amp_scaling", False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"max_grad_norm": value}, "expected a number above 0") for value in (0, -1.0, math.nan, "1", True)),
        ({"moment_dtype": torch.float16}, "expected float32, bfloat16 or None"),
        ({"moment_dtype": "bflaot16"}, "moment_dtype: .*did you mean 'bfloat16'"),
        ({"master_weights": "false"}, "expected True or False"),
        ({"skip_nonfinite": "no"}, "expected True or False"),
        ({"params": [{"params": [ONE], "max_grad_norm": 1.0}]}, "give it to the optimizer"),
        *(({"norm_group": value}, "expected a process group") for value in (True, 0, "world", [0, 1], -100)),
    ],
    ids=str,
)
def test_bad_options(options, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        phi.optim.AdamW(**{"params": [ONE], **options})


@pytest.mark.parametrize("name", NAMES)
def test_differentiable(name):
    kind = getattr(phi.optim, name)
    with pytest.raises(RuntimeError, match="differentiable=True is not supported"):
        kind([ONE], differentiable=True)
    optimizer = train(kind(new_params("cpu")), [0])
    with pytest.raises(phi.UnsupportedError, match="differentiable"):
        optimizer.add_param_group({"params": [ONE], "differentiable": True})
    optimizer.param_groups[0]["differentiable"] = True
    with pytest.raises(phi.UnsupportedError, match="differentiable"):
        optimizer.step()


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_sparse_grad_in_the_last_group(device, steps_before):
    dense, (last,) = new_params(device), new_params(device, shapes=[(4, 3)])
    optimizer = phi.optim.RAdam(
        [{"params": [(f"w{at}", x) for at, x in enumerate(dense)]}, {"params": [("table", last)]}]
    )
    train(optimizer, range(steps_before))
    give_grads([*dense, last])
    last.grad, before = last.grad.to_sparse(), everything_of(optimizer)
    with pytest.raises(RuntimeError, match="RAdam: param table: its grad is sparse"):
        optimizer.step()
    assert_same({key: value for key, value in everything_of(optimizer).items() if key in before}, before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda group, param: group.update(lr=math.nan), "learning_rate is nan"),
        (lambda group, param: group.update(max_grad_norm=1.0), "max_grad_norm holds for all groups"),
        (lambda group, param: group.update(skip_nonfinite=True), "skip_nonfinite holds for all groups"),
        (lambda group, param: group.update(betas=(0.9, 1.0)), "beta2 is 1.0"),
        (lambda group, param: setattr(param, "data", torch.ones(7)), r"param 0 of group 1: it is \(7,\) on cpu"),
        (lambda group, param: setattr(param, "grad", param.detach()), r"param\[0\] .* overlaps grad\[0\]"),
    ],
)
def test_a_fault_in_the_last_group(change, message):
    first, last = new_params("cpu"), new_params("cpu", shapes=[(4,)])
    optimizer = train(phi.optim.AdamW([{"params": first}, {"params": last}]), range(2))
    change(optimizer.param_groups[1], last[0])
    before = everything_of(optimizer)
    with pytest.raises(phi.PhiError, match=message):
        optimizer.step()
    assert_same(optimizer, before)
