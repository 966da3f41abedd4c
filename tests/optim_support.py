"""Params for the optimizers' tests, and torch's plain optimizers in float64 to hold them to."""

import torch

import phi
from tests.support import same_bits

NAMES = ["AdamW", "Adam", "RAdam"]
_LISTED = [*NAMES, "SGD", "Adagrad", "RMSprop", "Adadelta", "Adamax", "NAdam", "Lion", "Lamb", "Muon", "SparseAdam"]
# Any other optimizer joins the tests of every rule by itself, with its default options.
UNLISTED = [name for name in phi.optim.__all__ if isinstance(getattr(phi.optim, name), type) and name not in _LISTED]
SHAPES = [(3,), (33, 35), (), (0, 4), (2, 1024)]
PHI_OPTIONS = ("max_grad_norm", "skip_nonfinite", "master_weights", "moment_dtype", "stochastic_rounding")
MODES = {
    "plain": (torch.float32, {}),
    "half": (torch.bfloat16, {}),
    "master": (torch.bfloat16, {"master_weights": True}),
    "float32_moments": (torch.float16, {"moment_dtype": torch.float32}),
    "bfloat16_moments": (torch.float32, {"moment_dtype": torch.bfloat16}),
    "stochastic": (torch.bfloat16, {"stochastic_rounding": True}),
    "clipped": (torch.float32, {"max_grad_norm": 0.5, "skip_nonfinite": True}),
}


def rule_of(name):
    return getattr(phi.optim, name)._phi_rule


def new_params(device, dtype=torch.float32, shapes=SHAPES):
    return [torch.nn.Parameter(torch.randn(shape, device=device).to(dtype)) for shape in shapes]


def twins_of(params, dtype=None):
    return [torch.nn.Parameter(param.detach().to(dtype or param.dtype, copy=True)) for param in params]


def widened(tensor):
    return tensor.detach().to("cpu", torch.cdouble if tensor.is_complex() else torch.double, copy=True)


def give_grads(*models, seed=None):
    """The same new values to each."""
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    for first, *others in zip(*models, strict=True):
        values = torch.randn(first.shape, generator=generator, dtype=widened(first).dtype).to(first.dtype)
        for param in (first, *others):
            param.grad = torch.empty_like(param).copy_(values)


def train(optimizer, steps):
    """`steps` seed the grads."""
    for step in steps:
        give_grads(params_of(optimizer), seed=step)
        optimizer.step()
    return optimizer


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


class Pair:
    """phi's optimizer, and torch's on float64 copies. Each group is a dict with `params`, or a list of them."""

    def __init__(self, name, *groups, **options):
        groups = [group if isinstance(group, dict) else {"params": group} for group in groups]
        self.max_norm = options.get("max_grad_norm")
        copies = [self.copy_of(group) for group in groups]
        self.ours = getattr(phi.optim, name)(groups, **options)
        plain = {key: value for key, value in options.items() if key not in (*PHI_OPTIONS, "fused", "capturable")}
        self.theirs = getattr(torch.optim, name)(copies, **plain, foreach=False)

    @staticmethod
    def copy_of(group):
        return {**group, "params": [torch.nn.Parameter(widened(param)) for param in group["params"]]}

    @property
    def twins(self):
        return list(zip(params_of(self.ours), params_of(self.theirs), strict=True))

    def step(self, new_grads=True):
        if new_grads:
            give_grads(params_of(self.ours))
        for ours, theirs in self.twins:
            theirs.grad = None if ours.grad is None else widened(ours.grad).resolve_conj()
        if self.max_norm:
            self.norm = torch.nn.utils.clip_grad_norm_(params_of(self.theirs), self.max_norm, foreach=False)
        self.ours.step()
        self.theirs.step()
        return self

    def check(self, tolerance=2e-5):
        for ours, theirs in self.twins:
            state, expected = self.ours.state.get(ours, {}), self.theirs.state.get(theirs, {})
            assert state.keys() - {"master_param"} == expected.keys()
            # The norm of narrower grads is only as exact as float32.
            bound = 1e-11 if ours.dtype in (torch.double, torch.cdouble) and not self.max_norm else tolerance
            pairs = [(state.get("master_param", ours), theirs), *((state[key], expected[key]) for key in expected)]
            for got, wanted in pairs:
                torch.testing.assert_close(widened(got), widened(wanted), rtol=bound, atol=bound)


def everything_of(optimizer):
    """Copies of the params and all their state."""
    tensors = {}
    for number, param in enumerate(params_of(optimizer)):
        for key, value in {"param": param, **optimizer.state.get(param, {})}.items():
            tensors[number, key] = value.detach().clone()
    return tensors


def assert_same(first, second):
    first, second = (each if isinstance(each, dict) else everything_of(each) for each in (first, second))
    assert first.keys() == second.keys()
    differing = [key for key in first if not same_bits(first[key], second[key])]
    assert not differing, f"these differ: {differing}"
