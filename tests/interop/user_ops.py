"""Ops as users write them, each with the same in plain torch. A new process can import this and `define` them too."""

from types import SimpleNamespace

import torch

import phi
from phi import functor as fn

Meta = phi.TensorMeta


def define():
    @phi.elementwise(grad=True)
    def gated(x, gate, bias=None, *, beta: float = 1.0):
        return (x if bias is None else x + bias) * gate * fn.sigmoid(beta * gate)

    @phi.elementwise(grad=True)
    def polar(radius, angle):
        return {"across": radius * fn.cos(angle), "up": radius * fn.sin(angle), "is_far": radius > 1}

    @phi.register_op("project", grad="project_grad", key=("x", "weight"))
    def project(x: Meta, weight: Meta, *, scale: phi.Runtime[float] = 1.0):
        if x.dims[-1] != weight.dims[0]:
            raise phi.InvalidArgumentError(f"x is {x.dims} but weight is {weight.dims}")
        return Meta((*x.dims[:-1], weight.dims[1]), x.dtype, x.place)

    @phi.register_op("project_grad", outputs=("dx", "dweight"))
    def project_grad(x: Meta, weight: Meta, dout: Meta, *, scale: phi.Runtime[float] = 1.0):
        return x, weight

    @phi.register_kernel("project", backend="ALL_BACKEND", dtypes=["float32", "float64"])
    def project_kernel(x, weight, *, scale, out):
        out.share(x.data @ weight.data * scale)

    @phi.register_kernel("project_grad", backend="ALL_BACKEND", dtypes=["float32", "float64"])
    def project_grad_kernel(x, weight, dout, *, scale, dx, dweight):
        if dx is not None:
            dx.data.copy_(dout.data @ weight.data.T * scale)
        if dweight is not None:
            dweight.data.copy_(x.data.flatten(0, -2).T @ dout.data.flatten(0, -2) * scale)

    @phi.register_op("reverse", inplace={"out": "x"})
    def reverse(x: Meta):
        return x

    @phi.register_kernel("reverse", backend="ALL_BACKEND", dtypes="float32")
    def reverse_kernel(x, out):
        out.data.copy_(x.data.flip(-1))

    return SimpleNamespace(gated=gated, polar=polar, project=project, reverse=reverse)


def block(x, weight, bias):
    """Built-in ops, one from a function, one with several outputs, and one written by hand."""
    hidden = phi.run("project", phi.run("add", x, 0.5), weight, scale=0.25)
    across, up, _ = phi.run("polar", phi.run("gated", hidden, hidden.flip(-1), bias, beta=2.0), bias)
    return phi.run("sum", phi.run("multiply", across, phi.run("scale", up, scale=3.0)), axis=-1)


def plain_block(x, weight, bias):
    hidden = (x + 0.5) @ weight * 0.25
    radius = (hidden + bias) * hidden.flip(-1) * (2 * hidden.flip(-1)).sigmoid()
    return (radius * bias.cos() * 3 * radius * bias.sin()).sum(-1)


def block_inputs(device, rows=5, dtype=torch.float32):
    return tuple(
        torch.randn(dims, device=device, dtype=dtype, requires_grad=True) for dims in ((rows, 6), (6, 4), (4,))
    )


def assert_same_with_gradients(ours, theirs, inputs):
    """Against float64."""
    exact = [each.detach().double().requires_grad_(each.requires_grad) for each in inputs]
    found, expected = ours(*inputs), theirs(*exact)
    dout = torch.randn_like(found)
    gradients = torch.autograd.grad(found, [each for each in inputs if each.requires_grad], dout)
    expected_gradients = torch.autograd.grad(expected, [each for each in exact if each.requires_grad], dout.double())
    for got, wanted in zip((found, *gradients), (expected, *expected_gradients), strict=True):
        torch.testing.assert_close(got, wanted.to(got.dtype), rtol=1e-4, atol=1e-4)
