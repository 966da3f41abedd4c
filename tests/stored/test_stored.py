"""What users have stored keeps opening, and goes on as it would have."""

import copy
import pickle

import pytest
import torch

import phi
from tests.optim_support import params_of, widened
from tests.small_support import SMALL, in_floats
from tests.stored.add import CHECKPOINTS, FOLDER


def read(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=True)


def stepped_by_torch(kind, checkpoint, params, grads, max_grad_norm=None):
    """Each param and its state after one step of torch's plain optimizer in float64, from the master if it has one."""
    checkpoint = copy.deepcopy(checkpoint)
    wide = [widened(checkpoint["state"][at].pop("master_param", param)) for at, param in enumerate(params)]
    optimizer = kind([{"params": [wide[at] for at in group["params"]]} for group in checkpoint["param_groups"]])
    optimizer.load_state_dict(checkpoint)
    for param, grad in zip(wide, grads, strict=True):
        param.grad = widened(grad)
    if max_grad_norm:
        torch.nn.utils.clip_grad_norm_(wide, max_grad_norm)
    optimizer.step()
    return [{"param": param, "master_param": param, **optimizer.state[param]} for param in wide]


def assert_follows(optimizer, expected):
    """A half type may be one unit off, since it may round at random."""
    for param, right in zip(params_of(optimizer), expected, strict=True):
        for key, got in {"param": param, **optimizer.state[param]}.items():
            rtol, atol = (1e-12, 1e-12) if got.dtype is torch.float64 else (2e-6 + torch.finfo(got.dtype).eps, 2e-7)
            torch.testing.assert_close(widened(got), widened(right[key]), rtol=rtol, atol=atol)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_loads_whole_and_goes_on(device, name):
    stored = read(name)
    checkpoint, params = stored["checkpoint"], [param.to(device, copy=True) for param in stored["params"]]
    groups = [{"params": [params[at] for at in group["params"]]} for group in checkpoint["param_groups"]]
    optimizer = getattr(phi.optim, stored["optimizer"])(groups)
    optimizer.load_state_dict(read(name)["checkpoint"])

    loaded = optimizer.state_dict()
    torch.testing.assert_close(loaded["state"], checkpoint["state"], rtol=0, atol=0, check_device=False)
    for group, saved in zip(loaded["param_groups"], checkpoint["param_groups"], strict=True):
        assert {key: group[key] for key in saved} == saved

    for param, grad in zip(params, stored["grads"], strict=True):
        param.grad = grad.to(device)
    optimizer.step()
    torchs = getattr(torch.optim, stored["optimizer"])
    assert_follows(optimizer, stepped_by_torch(torchs, checkpoint, stored["params"], stored["grads"]))

    for at, param in enumerate(params):
        now, then = {"param": param, **optimizer.state[param]}, {"param": stored["next_params"][at]}
        then |= stored["next_state"][at]
        assert {key: now[key].dtype for key in now} == {key: then[key].dtype for key in then}
        # Other random bits would round a third of these the other way. Another backend's last bits may tip one.
        halves = [key for key in now if now[key].dtype.itemsize == 2]
        assert [key for key in halves if (now[key].cpu() != then[key]).sum() > 1] == []


@pytest.mark.parametrize("options", [SMALL, {}], ids=["small", "floats"])
def test_small_state_loads_whole_and_goes_on(place, options):
    stored = read("small_state")
    optimizer = phi.optim.AdamW(params := [param.to(place, copy=True) for param in stored["params"]], **options)
    optimizer.load_state_dict(stored["checkpoint"])
    for param, grad, saved in zip(params, stored["grads"], stored["checkpoint"]["state"].values(), strict=True):
        torch.testing.assert_close(in_floats(param, optimizer.state[param]), in_floats(param, saved), rtol=0, atol=0)
        param.grad = grad.to(place)
    optimizer.step()
    for at, param in enumerate(params):
        now, then = (
            in_floats(param, optimizer.state[param]),
            in_floats(stored["next_params"][at], stored["next_state"][at]),
        )
        torch.testing.assert_close(now["param"], then["param"], rtol=2**-14, atol=1e-7)
        # Another dither would round a third of the codes the other way. Another backend's last bits may tip a few.
        for key in (key for key in stored["next_state"][at] if options and key.endswith(("_codes", "_scales"))):
            assert (optimizer.state[param][key].cpu() != stored["next_state"][at][key]).sum() <= 3


@pytest.fixture
def whole_objects():
    return torch.load(FOLDER / "whole_objects.pt", weights_only=False)


@pytest.mark.parametrize(("at", "name"), list(enumerate(["AdamW", "Adam", "RAdam"])))
def test_a_pickled_optimizer_goes_on(whole_objects, at, name):
    optimizer = whole_objects["optimizers"][at]
    assert (type(optimizer), optimizer.max_grad_norm) == (getattr(phi.optim, name), 0.5)
    (param,) = params_of(optimizer)
    assert (optimizer.state[param]["step"], optimizer.param_groups[0]["lr"]) == (7, 0.1)
    param.grad = torch.arange(6.0)
    expected = stepped_by_torch(getattr(torch.optim, name), optimizer.state_dict(), [param], [param.grad], 0.5)
    optimizer.step()
    assert_follows(optimizer, expected)


def test_a_pickled_module_runs_and_its_weights_load(whole_objects):
    module, new = whole_objects["module"], phi.nn.FusedDropoutActBias(4, "relu")
    new.load_state_dict({"bias": torch.tensor([-2.0, -1, 0, 1])})
    assert (module.p, module.training) == (0.25, True)
    assert module.eval()(torch.ones(4)).tolist() == new.eval()(torch.ones(4)).tolist() == [0, 0, 1, 2]


def test_a_pickled_model_is_still_patched():
    model, x = torch.load(FOLDER / "patched_model.pt", weights_only=False), torch.randn(3, 4)
    plain = torch.nn.TransformerEncoderLayer(4, 1, 4, 0.0)
    plain.load_state_dict(model.state_dict())
    with phi.trace() as trace:
        torch.testing.assert_close(model(x), plain(x))
    assert [event.op for event in trace.events] == ["dropout_add_layer_norm"] * 2


def test_a_pickled_plan_can_be_read():
    plan = torch.load(FOLDER / "plan.pt", weights_only=False)
    assert (plan.kernel.name, plan.outputs["out"].dims) == ("add_reference", (2, 3))
    assert [(each.argument, each.nbytes) for each in plan.transforms] == [("x", 24)]
    assert "add_reference" in str(plan)


def test_a_pickled_trace_and_summary_can_be_read(tmp_path):
    trace, summary = torch.load(FOLDER / "trace.pt", weights_only=False)
    assert [(each.op, each.kind, each.nbytes, each.module) for each in trace.torch_copies] == [
        ("reshape", "layout", 24, None)
    ]
    assert str(trace).startswith("0 calls, 3 copies of 72 B in all")
    assert "train.py:1  add: x (layout)" in str(summary)
    assert (summary.step, summary.model_dump()["copies"][0]["module"]) == (None, None)
    trace.save(tmp_path / "page.html")


def test_every_name_that_a_pickle_may_hold_is_found():
    for line in (FOLDER / "pickled_names.txt").read_text().splitlines():
        module, name = line.split()
        assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == name


def test_the_calls_that_exported_programs_hold():
    x, y, ops = torch.tensor([[1.0, 2], [3, 4]]), torch.ones(2), torch.ops.phi
    results = '"results":[["out",null,"float64",[0],"cpu (s0,)"]]'
    text = '{"arguments":{"x":{"tensors":0},"axis":{"tuple":[1]},"dtype":{"torch":"float64"}},' + results + "}"
    assert [(each.dtype, each.tolist()) for each in ops.run("sum", text, [x], [], 0)] == [(torch.float64, [3, 7])]
    ops.run_("scale_", '{"arguments":{"x":{"tensors":0},"scale":{"number":0}},"results":[]}', [y], [], [5], 0)
    assert y.tolist() == [5, 5]
    assert [str(each._schema).partition("(")[2] for each in (ops.run.seeded, ops.run_.one)] == [
        "str op, str call, Tensor[] tensors, SymInt[] numbers, int serial, Tensor beside) -> Tensor[]",
        "str op, str call, Tensor(a!)[] written, Tensor[] tensors, SymInt[] numbers, int serial) -> Tensor",
    ]
