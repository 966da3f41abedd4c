"""Use phi on a torch whose private interfaces are gone or have changed: `python -m ... missing|changed DEVICE`.

torch needs them itself, so they are hidden only while phi looks for them.
"""

import importlib
import re
import sys
import types
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

PACKAGE = Path(__file__).parents[1] / "phi"
FOLDERS = "core", "registry/plan", "debug"  # whose torch_internals.py try interfaces at import
SOURCE = "".join((PACKAGE / folder / "torch_internals.py").read_text() for folder in FOLDERS)
NAMES = re.findall(r'\bprivate\(\s*"([\w.]+)"', SOURCE)


def does_nothing(*_, **__):
    """Whatever is asked of its result, the answer is yes."""
    return types.SimpleNamespace(check=lambda *_: True)


@contextmanager
def hidden(name, how):
    owner, _, attribute = f"torch.{name}".rpartition(".")
    owner = attrgetter(owner)(sys.modules[__name__])
    if owner is torch.Tensor:  # it inherits them from a type that cannot be changed
        with mock.patch.object(owner, attribute, None if how == "missing" else does_nothing):
            yield
    else:
        with mock.patch.dict(vars(owner), {attribute: does_nothing}):
            if how == "missing" or "cuda" in name or "pytree" in name:  # those are only looked up
                del vars(owner)[attribute]
            yield


def import_internals_blind(how):
    packages = "phi", "phi.core", "phi.registry", "phi.registry.plan", "phi.debug"
    for name in packages:  # their own code would load all the rest
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(PACKAGE.parent.joinpath(*name.split(".")))]
    with ExitStack() as stack:
        for name in NAMES:
            stack.enter_context(hidden(name, how))
        internals, *_ = [importlib.import_module(f"phi.{each.replace('/', '.')}.torch_internals") for each in FOLDERS]
    for name in packages:
        del sys.modules[name]
    if how == "missing":
        del torch._C.__file__  # and so there is no replay, and no team of threads
    trusted = set(NAMES) - set(internals.unusable)
    assert trusted == {"_C._dynamo.guards._empty_strided_cuda"}, trusted  # it is dropped with the CPU's


def check_ops(phi, device):
    x = torch.randn(300, 300, device=device)
    for y in (x + 1, x.T, torch._neg_view(x), x[0]) * 2:
        assert torch.equal(phi.run("add", x, y), x + y)
    torch.testing.assert_close(phi.run("sum", x, axis=0), x.sum(0), atol=1e-4, rtol=1e-5)

    target = x.clone()
    phi.run("add_", target, x)
    assert (target._version, torch.equal(target, 2 * x)) == (1, True)

    leaf = x.clone().requires_grad_()
    phi.run("multiply", leaf, x).sgn().sum().backward()  # the gradient of sgn is zeros without memory
    assert torch.equal(leaf.grad, torch.zeros_like(x))


def check_optimizer(phi, device):
    ours = [torch.randn(dims, device=device, requires_grad=True) for dims in ((5000,), (3, 4))]
    theirs = [param.detach().clone().requires_grad_() for param in ours]
    optimizers = phi.optim.AdamW(ours, lr=0.1, max_grad_norm=1.0), torch.optim.AdamW(theirs, lr=0.1)
    for _ in range(3):
        for first, second in zip(ours, theirs, strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def check_dropout(phi, device):
    from tests.dropout_support import assert_backward_had_the_same_mask, leaves

    dropout, (x, bias) = phi.nn.fused_dropout_act_bias, leaves(device)
    graphs = torch.compile(dropout, fullgraph=True, backend="aot_eager"), make_fx(lambda *both: dropout(*both))(x, bias)
    for function in (dropout, *graphs):
        out = function(x, bias)
        out.backward(dout := torch.randn_like(x))
        assert_backward_had_the_same_mask(out, x, bias, dout)
    assert not torch.equal(graphs[1](x, bias), graphs[1](x, bias))


def check_trace(phi, device):
    x = torch.ones(4, 6, device=device)
    with phi.trace() as trace, phi.flags(use_stride_kernel=False):
        result = torch.compile(lambda x: phi.run("add", x.T, 1) * 2, backend="eager")(x)
    assert [[each.argument for each in event.transforms] for event in trace.events] == [["x"]]
    assert result.tolist() == [[4.0] * 4] * 6


def check_refusals(phi, device):
    x = torch.ones(3, device=device)
    with forward_ad.dual_level(), pytest.raises(phi.InvalidArgumentError, match="tangent"):
        phi.run("add", phi.DenseTensor(forward_ad.make_dual(x, x)), x)
    with pytest.warns(UserWarning, match="a tracer cannot see this call"):
        make_fx(lambda x: phi.run("add", phi.DenseTensor(x), x).data)(x)
    with pytest.raises(phi.UnsupportedError, match="torch's own copies needs"), phi.trace(torch_copies=True):
        pass
    with pytest.raises(phi.UnsupportedError, match="version needs"):
        _ = phi.DenseTensor(x).version


def check_streams(phi):
    from phi.core.torch_internals import keep_gpu_busy

    x, late = torch.zeros(5000, device="cuda"), torch.ones(5000, device="cuda")
    phi.run("add", x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_gpu_busy(100_000_000)  # on any other stream, the call would run before the ones arrive
        result = phi.run("add", x.copy_(late), x)
    torch.cuda.synchronize()
    assert torch.equal(result, 2 * late)


def main(how, device):
    import_internals_blind(how)
    phi = importlib.import_module("phi")
    torch.manual_seed(0)
    check_ops(phi, device)
    check_optimizer(phi, device)
    if how == "missing":  # the same fallbacks serve both, and these take seconds
        for check in (check_dropout, check_trace, check_refusals):
            check(phi, device)
    if device == "cuda":
        check_streams(phi)
    print("right")


if __name__ == "__main__":
    main(*sys.argv[1:])
