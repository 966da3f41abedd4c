"""`softcap`: `cap * tanh(x * scale / cap)`, with a scale for each column. Importing this registers it."""

from typing import Annotated

import torch
from pydantic import Field

import phi


@phi.register_op("softcap", inplace={"out": "x"})
def softcap(
    x: phi.TensorMeta, scale: phi.TensorMeta, *, cap: Annotated[phi.Runtime[float], Field(gt=0)] = 30.0
) -> phi.TensorMeta:
    if not x.dims or scale.dims != x.dims[-1:]:
        raise phi.InvalidArgumentError(f"scale has dims {scale.dims}; expected the last of x's {x.dims}")
    return x


@phi.register_kernel("softcap", backend="CPU", layout="STRIDED", dtypes=["float32", "float64", "float16", "bfloat16"])
def softcap_reference(x: phi.DenseTensor, scale: phi.DenseTensor, *, cap: float, out: phi.DenseTensor) -> None:
    """The word in its name makes this the kernel that `phi check` compares the others with."""
    out.data.copy_(cap * torch.tanh(x.data.double() * scale.data.double() / cap))


@phi.register_kernel(
    "softcap",
    backend="GPU",
    layout="ALL_LAYOUT",
    dtypes=["float32", "float16", "bfloat16"],
    inputs={"scale": phi.Arg(dtype="float32")},
)
def softcap_triton(x: phi.DenseTensor, scale: phi.DenseTensor, *, cap: float, out: phi.DenseTensor) -> None:
    """It is handed row-major tensors, and `scale` as float32 on the GPU, whatever the caller has."""
    from phi_softcap.gpu import launch  # every program loads a plugin, so Triton waits until it is needed

    if x.numel:
        launch(x.data, scale.data, out.data, cap)
