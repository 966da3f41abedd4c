"""The shapes of the models whose params the optimizers step."""

import math
from typing import NamedTuple

import torch

Shape = tuple[int, ...]


class Model(NamedTuple):
    name: str
    shapes: list[Shape]
    channels_last: bool = False

    @property
    def numel(self) -> int:
        return sum(map(math.prod, self.shapes))

    def within(self, elements: int) -> "Model":
        """Itself, unless the run is to be smaller. Then a few of its tensors, cut short."""
        if self.numel <= 4 * elements:
            return self
        return self._replace(shapes=[(min(math.prod(shape), max(elements // 8, 1)),) for shape in self.shapes[:8]])

    def params(self, device: torch.device, dtype: torch.dtype = torch.float32) -> list[torch.nn.Parameter]:
        tensors = (torch.randn(shape, device=device, dtype=dtype) for shape in self.shapes)
        if self.channels_last:
            tensors = (x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors)
        return list(map(torch.nn.Parameter, tensors))


def _gpt2(width: int = 768) -> list[Shape]:
    norm: list[Shape] = [(width,), (width,)]

    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs * width, outputs * width), (outputs * width,)]

    layer = [*norm, *linear(1, 3), *linear(1, 1), *norm, *linear(1, 4), *linear(4, 1)]
    return [(50257, width), (1024, width), *layer * 12, *norm]


def _resnet50() -> list[Shape]:
    def convolution(inputs: int, outputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(inputs, width, 1) + convolution(width, width, 3) + convolution(width, 4 * width, 1)
            shapes += convolution(inputs, 4 * width, 1) if block == 0 else []
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


def _qwen3_layer() -> list[Shape]:
    attention: list[Shape] = [(2048, 1024), (1024, 1024), (1024, 1024), (1024, 2048), (128,), (128,)]
    return [*attention, (3072, 1024), (3072, 1024), (1024, 3072), (1024,), (1024,)]


QWEN = Model("Qwen3-0.6B (310 tensors)", [(151_936, 1024), *_qwen3_layer() * 28, (1024,)])
QWEN_MATRICES = Model("Qwen3-0.6B's 196 matrices", [shape for shape in QWEN.shapes[1:] if shape[1:]])
GPT2 = Model("GPT-2 (148 tensors)", _gpt2())
RESNET = Model("ResNet-50 (161 tensors)", _resnet50())
RESNET_NHWC = Model("ResNet-50, channels-last", _resnet50(), channels_last=True)
ADAPTERS = Model("448 tensors of (16, 4096)", [(16, 4096)] * 448)


def small_tensors(count: int) -> Model:
    return Model(f"{count:,} tensors of (16, 256)", [(16, 256)] * count)
