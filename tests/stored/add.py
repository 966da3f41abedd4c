"""The recipe of each stored file, which is the only record of how it was made.

When a format grows, add a recipe and run `python -m tests.stored.add`. That writes only the files that are missing.
"""

import copy
from pathlib import Path
from unittest import mock

import torch

import phi
from tests.optim_support import give_grads, params_of, train
from tests.small_support import SMALL

FOLDER = Path(__file__).parent
STEPS = 7  # RAdam rectifies from the sixth
SHAPES = [(5, 13), (31,)]

# Each file's optimizer, and the dtype and options of its two groups.
CHECKPOINTS = {
    "adamw": (
        "AdamW",
        (torch.float32, {"amsgrad": True, "weight_decay": 0.1}),
        (torch.bfloat16, {"master_weights": True, "betas": (0.8, 0.95)}),
    ),
    "adamw_bfloat16": (
        "AdamW",
        (torch.bfloat16, {"stochastic_rounding": True}),
        (torch.float32, {"moment_dtype": torch.bfloat16, "eps": 0.01}),
    ),
    "adam": (
        "Adam",
        (torch.float64, {"weight_decay": 0.1, "maximize": True}),
        (torch.float16, {"master_weights": True, "amsgrad": True}),
    ),
    "radam": (
        "RAdam",
        (torch.float32, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        (torch.bfloat16, {"master_weights": True, "moment_dtype": torch.bfloat16, "stochastic_rounding": True}),
    ),
}


def checkpoint(name, *groups):
    """A run's checkpoint and params, and the grads and results of its next step."""
    groups = [
        {"params": [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in SHAPES], "lr": rate, **options}
        for (dtype, options), rate in zip(groups, (0.05, 0.125), strict=True)
    ]
    optimizer = getattr(phi.optim, name)(groups)
    params = params_of(optimizer)
    give_grads(params[:1])
    optimizer.step()  # so that the step counts differ
    train(optimizer, range(STEPS))
    stored = {"optimizer": name, "checkpoint": copy.deepcopy(optimizer.state_dict()), "params": _copies(params)}
    train(optimizer, [STEPS])
    stored["grads"] = _copies(param.grad for param in params)
    return stored | {"next_params": _copies(params), "next_state": optimizer.state_dict()["state"]}


def small_state():
    """The same for format 2."""
    shapes = [(4, 1024), (33, 125), (8200,), (2, 65, 32), (31,)]
    params = [torch.nn.Parameter(torch.randn(shape).bfloat16()) for shape in shapes]
    optimizer = train(phi.optim.AdamW(params, lr=0.05, **SMALL), range(STEPS))
    stored = {"checkpoint": copy.deepcopy(optimizer.state_dict()), "params": _copies(params)}
    train(optimizer, [STEPS])
    stored["grads"] = _copies(param.grad for param in params)
    return stored | {"next_params": _copies(params), "next_state": optimizer.state_dict()["state"]}


def whole_objects():
    """What `torch.save(model)` and `torch.save(optimizer)` write, which names phi's classes."""
    module = phi.nn.FusedDropoutActBias(4, "relu", 0.25)
    kinds = phi.optim.AdamW, phi.optim.Adam, phi.optim.RAdam
    optimizers = [kind([torch.nn.Parameter(torch.randn(6))], lr=0.1, max_grad_norm=0.5) for kind in kinds]
    with torch.no_grad():
        module.bias.copy_(torch.arange(4) - 2)
    return {"module": module, "optimizers": [train(each, range(STEPS)) for each in optimizers]}


def patched_model():
    model = torch.nn.TransformerEncoderLayer(4, 1, 4, 0.0)
    phi.patch(model)
    return model


def plan():
    with phi.flags(use_stride_kernel=False, cpu_isa="off"):
        return phi.explain("add", torch.ones(3, 2).T, 1.0)


def trace():
    """A trace with no call of phi's, and the summary of one with a call."""
    x, made = torch.ones(3, 2), []
    for source in ("x.T.reshape(-1), x.T.contiguous(), x.T.contiguous()", "phi.run('add', x.T, 1.0)"):
        with phi.trace(torch_copies=True, max_events=1) as each, phi.flags(use_stride_kernel=False, cpu_isa="off"):
            eval(compile(source, "train.py", "eval"), {"x": x, "phi": phi})
        made.append(each)
    return made[0], made[1].summary()


def _copies(tensors):
    return [tensor.detach().clone() for tensor in tensors]


def _add(name, make, *arguments):
    if not (path := FOLDER / f"{name}.pt").exists():
        torch.manual_seed(0)
        torch.save(make(*arguments), path)


if __name__ == "__main__":
    for name, recipe in CHECKPOINTS.items():
        _add(name, checkpoint, *recipe)
    _add("small_state", small_state)
    _add("whole_objects", whole_objects)
    _add("patched_model", patched_model)
    _add("trace", trace)
    # The plan must hold no path of a checkout.
    with mock.patch("phi.registry.define.kernel.source_of", return_value="phi/ops/add.py:1"):
        _add("plan", plan)
