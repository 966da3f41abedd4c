"""Random formats of state, with a checkpoint in the middle. They are decoded with none of phi's code."""

import io
import random
from contextlib import nullcontext

import pytest
import torch

import phi
from tests.optim_support import assert_same, params_of
from tests.properties.fuzzing import seeds_of_its_own
from tests.properties.stored import assert_stores, draw_format, draw_shape
from tests.small_support import in_floats
from tests.support import EMULATED

# Each with its options, and the state that has codes.
RULES = [
    *[("AdamW", {"weight_decay": 0.1}, {"exp_avg", "exp_avg_sq"})] * 4,
    ("Adam", {"amsgrad": True}, {"exp_avg", "exp_avg_sq"}),
    ("RAdam", {"betas": (0.9, 0.95)}, {"exp_avg", "exp_avg_sq"}),
    ("NAdam", {}, {"exp_avg", "exp_avg_sq"}),
    ("Adamax", {}, {"exp_avg"}),
    ("Adadelta", {}, {"square_avg", "acc_delta"}),
    ("SGD", {"momentum": 0.9, "nesterov": True}, {"momentum_buffer"}),
    ("RMSprop", {"momentum": 0.5}, {"square_avg", "momentum_buffer"}),
]
ERROR = 2e-5  # of a step in float32, relative to its terms


class Run:
    """An optimizer with a group for each of `formats`, on copies of the `values`."""

    def __init__(self, rule, values, formats):
        (self.name, self.options, self.coded), self.formats = rule, formats
        groups = [{"params": [torch.nn.Parameter(x.detach().clone()) for x in group]} for group in values]
        groups = [group | options for group, options in zip(groups, formats, strict=True)]
        self.optimizer = getattr(phi.optim, self.name)(groups, lr=0.01, **self.options)
        self.params = params_of(self.optimizer)

    def resumed(self, formats, loads_params_last=False, map_location=None):
        torch.save(self.optimizer.state_dict(), file := io.BytesIO())
        values = [[x * 0 if loads_params_last else x for x in group["params"]] for group in self.optimizer.param_groups]
        other = Run((self.name, self.options, self.coded), values, formats)
        other.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location, weights_only=True))
        for param, value in zip(other.params, self.params, strict=True):
            param.data.copy_(value)
        return other

    def floats(self):
        return [in_floats(param, self.optimizer.state.get(param, {})) for param in self.params]

    def step(self, grads, in_backward):
        given = [(param, grad) for param, grad in zip(self.params, grads, strict=True) if grad is not None]
        with self.optimizer.in_backward() if in_backward else nullcontext():
            torch.autograd.backward(*zip(*given, strict=True))
        if not in_backward:
            self.optimizer.step()
            self.optimizer.zero_grad()
        assert all(param.grad is None for param in self.params)

    def checked_step(self, grads, in_backward):
        """Against torch's optimizer in float64, from the very state that it has."""
        before = self.floats()
        self.step(grads, in_backward)
        for param, old, grad in zip(self.params, before, grads, strict=True):
            if grad is not None and param.numel():
                twin = old["param"].clone()
                plain = getattr(torch.optim, self.name)([twin], lr=0.01, foreach=False, **self.options)
                plain.state[twin] = {key: x.clone() for key, x in old.items() if key != "param"}
                twin.grad = grad.cpu().double()
                plain.step()
                new = {"param": twin, **plain.state[twin], "step": old.get("step", torch.tensor(0.0)) + 1}
                spreads = {key: ERROR * (x.abs() + abs(old.get(key, 0))) for key, x in new.items()}
                spreads["param"] += ERROR * (twin - old["param"]).abs().mean()
                assert_stores(param, self.optimizer.state[param], {x: (new[x].double(), spreads[x]) for x in new})
        self.assert_has_its_formats()

    def assert_has_its_formats(self):
        for group, asked in zip(self.optimizer.param_groups, self.formats, strict=True):
            for param, state in ((x, self.optimizer.state[x]) for x in group["params"] if x in self.optimizer.state):
                is_large = param.numel() >= (4096 if param.ndim > 1 else 8193)
                coded = {key.removesuffix("_codes") for key in state if key.endswith("_codes")}
                assert coded == (self.coded if is_large and asked["moment_dtype"] is torch.int8 else set())
                is_compact = asked["master_weights"] == "compact" and param.dtype is torch.bfloat16
                assert ("master_bits" in state) == is_compact
                home = "cpu" if asked["offload"] else param.device.type
                assert {x.device.type for x in state.values() if x.numel() > 1} <= {home}


def draw_values(rng, dtype, device):
    values = [torch.randn(draw_shape(rng, large=0.7)).to(device, dtype) for _ in range(rng.randint(1, 3))]
    return [x.mT.contiguous().mT if x.ndim > 1 and rng.random() < 0.15 else x for x in values]


def draw_grads(rng, params):
    """Of very different sizes, some with many zeros. float16 has no range for that."""
    grads = []
    for param in params:
        grad = torch.randn(param.shape)
        if param.dtype is torch.float16:
            grad += grad.sign()
        else:
            grad *= (rng.choice((0, 1, 3)) * torch.randn(param.shape).clamp(-3, 3) + rng.uniform(-6, 3)).exp()
            grad *= torch.rand(param.shape) >= rng.choice((0, 0, 0.5, 0.97))
        grads.append(None if grads and rng.random() < 0.15 else grad.to(param))
    return grads


def check(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtypes = [rng.choice((*[torch.bfloat16] * 5, torch.float32, torch.float32, torch.float16, torch.float64))]
    dtypes += rng.choice(([], [], dtypes, [torch.float32]))
    rule, values = rng.choice(RULES), [draw_values(rng, dtype, device) for dtype in dtypes]
    formats, other_formats = ([draw_format(rng, dtype) for dtype in dtypes] for _ in range(2))
    try:
        unbroken = Run(rule, values, formats)
        for _ in range(rng.randint(1, 3)):
            unbroken.checked_step(draw_grads(rng, unbroken.params), rng.random() < 0.3)

        resumed = unbroken.resumed(formats, rng.random() < 0.5, rng.choice((None, "cpu")))
        converted = unbroken.resumed(other_formats, map_location=rng.choice((None, "cpu")))
        converted.assert_has_its_formats()
        for param, saved in zip(converted.params, unbroken.floats(), strict=True):
            if param.numel():
                assert_stores(param, converted.optimizer.state.get(param, {}), {k: (x, 0) for k, x in saved.items()})

        for _ in range(2):
            unbroken.step(grads := draw_grads(rng, unbroken.params), rng.random() < 0.3)
            resumed.step(grads, rng.random() < 0.3)
            assert_same(resumed.optimizer, unbroken.optimizer)
        converted.checked_step(grads, rng.random() < 0.3)
    except Exception as error:
        shapes = [[(x.dtype, tuple(x.shape), x.stride()) for x in group] for group in values]
        error.add_note(f"{rule[:2]}\n{shapes}\n{formats}\nand then {other_formats}")
        raise


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # of float16 moments, and of options that change nothing
def test_formats(device, fuzz, request):
    fuzz(lambda seed: check(seed, device), seeds_of_its_own(request.node, 1 if EMULATED else 3))
