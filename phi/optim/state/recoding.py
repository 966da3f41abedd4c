"""Convert a tensor of state between floats and its small form, in torch's ops and a part at a time.

All are this rank's parts, and may lie anywhere. The work is done on the param's `device`.
"""

from collections.abc import Callable, Iterator

import torch

from phi.compiler.blocks import BLOCK, LANE, blocks_in, runs_of
from phi.compiler.graph import Graph, Level, Node
from phi.compiler.value import Tracer
from phi.compiler.words import Word
from phi.core.dtype import DataType
from phi.kernels.cpu.reference import Box, boxes
from phi.kernels.torch_ops import evaluate
from phi.optim.state.formats import Code, joined

_AT_ONCE = 1 << 19  # elements. Each takes about a hundred bytes on the way
_HALF_A_PLACE = 0x8000  # of a bfloat16, in a float32's bits


def encode(code: Code, moment: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, device: torch.device) -> None:
    """To the nearest codes."""
    graph = _graph(lambda moment: code.coded(moment, 0.0), DataType.FLOAT32)
    moment, codes, scales = _as_rows(moment, codes, scales)
    for part in _parts(moment):
        new_codes, new_scales = _evaluated(graph, _in_blocks(moment[part].to(device)))
        codes[part] = new_codes.flatten(1)[:, : codes[part].shape[1]].to(codes.dtype)
        scales[_blocks_of(part)] = new_scales[..., 0].to(scales.dtype)


def decode(code: Code, moment: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, device: torch.device) -> None:
    """`moment` is row-major."""
    graph = _graph(lambda *given: (code.decoded(*given),), DataType.INT32, DataType.INT32)
    moment, codes, scales = _as_rows(moment, codes, scales)
    for part in _parts(moment):
        (values,) = _evaluated(
            graph, _in_blocks(codes[part].to(device)), scales[_blocks_of(part)].to(device)[..., None]
        )
        moment[part] = values.flatten(1)[:, : moment[part].shape[1]]


def join(master: torch.Tensor, param: torch.Tensor, bits: torch.Tensor) -> None:
    graph = _graph(lambda *given: (joined(*given),), DataType.FLOAT32, DataType.INT32)
    for part in _parts(master):
        master[part].copy_(_evaluated(graph, param[part], bits[part].to(param.device))[0])


def keep_low_bits(master: torch.Tensor, param: torch.Tensor, bits: torch.Tensor) -> None:
    """The param settles a tie. It may not have been loaded yet, and will then be the master's nearest."""
    for part in _parts(master):
        wide = master[part].to(param.device, torch.float32)
        gap, to_nearest = (wide.view(torch.int32) - x.float().view(torch.int32) for x in (param[part], wide.bfloat16()))
        gap = torch.where(gap.abs() <= _HALF_A_PLACE, gap, to_nearest)
        bits[part].copy_(((gap + 128) >> 8).clamp(-128, 127))


def _graph(math: Callable[..., tuple[Word, ...]], *dtypes: DataType) -> Graph:
    tracer = Tracer(DataType.FLOAT32)
    inputs = (Word(tracer.record(Node("input", (), dtype, Level.ELEMENT, str(at)))) for at, dtype in enumerate(dtypes))
    return tracer.graph({str(at): word.value for at, word in enumerate(math(*inputs))})


def _evaluated(graph: Graph, *inputs: torch.Tensor) -> list[torch.Tensor]:
    """The padding is zeros, so all lanes may count."""
    given = {LANE: 0} | {str(at): tensor for at, tensor in enumerate(inputs)}
    return list(evaluate(graph, given, inputs[0].device).values())


def _as_rows(moment: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, ...]:
    rows, width = runs_of(tuple(codes.shape))
    return moment.reshape(rows, width), codes.reshape(rows, width), scales.reshape(rows, blocks_in(width))


def _parts(tensor: torch.Tensor) -> Iterator[Box]:
    return (box for box, _ in (boxes(tuple(tensor.shape), _AT_ONCE) if tensor.numel() else ()))


def _blocks_of(part: Box) -> Box:
    rows, columns = part
    return rows, slice(columns.start // BLOCK, blocks_in(columns.stop))


def _in_blocks(rows: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(rows, (0, -rows.shape[1] % BLOCK)).reshape(len(rows), -1, BLOCK)
