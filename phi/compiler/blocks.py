"""What a program over lists has for state that is coded: a block of neighbours shares a scale.

A tensor's rows are its slices along the first dimension, and a vector is one row. Each row is cut into blocks, in
row-major order, and its last one may be short. The loops give each element its block's scale, and store one for all.

Blocks follow the logical order, and not memory. So scales are sharded as their param is, and no copy or checkpoint
changes their meaning.
"""

import math

from phi.core.strides import Dims

BLOCK = 16
SCALES = "_scales"  # ends the name of an argument that has one element for each block
LANE = "the lane"  # an element's index in its block, or -1 past the end of a short one


def is_per_block(name: str) -> bool:
    return name.removesuffix("_out").endswith(SCALES)


def blocks_in(width: int) -> int:
    return -(-width // BLOCK)


def runs_of(dims: Dims) -> tuple[int, int]:
    """How many rows there are, and their width. Rows of whole blocks count as one."""
    width = math.prod(dims[1:])
    return (dims[0], width) if len(dims) > 1 and width % BLOCK else (1, math.prod(dims))


def scale_dims(dims: Dims) -> Dims:
    """They keep as many of the leading dims as they can, so that they can be sharded as the tensor is."""
    kept = dims[:-1] if len(dims) < 2 or dims[-1] % BLOCK == 0 else dims[:1]
    return *kept, blocks_in(math.prod(dims[len(kept) :]))
