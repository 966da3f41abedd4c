"""The one stream of random numbers, which every backend reproduces: Philox 4x32-10, cut into 16-bit draws.

Draw i is in block i // 8. A block's key is the seed, and its counter is the block's number and then the offset, each
as two words with the lower one first. Its four words give two draws each, again the lower half first.
"""

from typing import Any

import numpy as np
import numpy.typing as npt

from phi.core.meta import TensorMeta

ROUNDS = 10
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
DRAWS_PER_BLOCK = 8
WORD = 0xFFFFFFFF


class Draws(TensorMeta):
    """A packed uint16 input that is in no memory: its address is that of two int64s, a seed and an offset.

    To a loop it is one more row-major input, so dropout needs no loops of its own for strides or sums.
    """

    __slots__ = ()


def philox(block: Any, seed: Any, offset: Any) -> tuple[Any, Any]:
    """A block's draws, as two 64-bit halves. It works on any 64-bit integers whose `>>` shifts in zeros.

    The upper half of a word holds leftovers until the end.
    """
    words, keys = (block, block >> 32, offset, offset >> 32), (seed, seed >> 32)
    for _ in range(ROUNDS):
        first, second = (words[0] & WORD) * MULTIPLIERS[0], (words[2] & WORD) * MULTIPLIERS[1]
        words = (second >> 32) ^ words[1] ^ keys[0], second, (first >> 32) ^ words[3] ^ keys[1], first
        keys = keys[0] + KEY_STEPS[0], keys[1] + KEY_STEPS[1]
    return (words[0] & WORD) | (words[1] << 32), (words[2] & WORD) | (words[3] << 32)


def draws_at(indices: npt.NDArray[Any], seed: int, offset: int) -> npt.NDArray[np.uint16]:
    """`seed` and `offset` are unsigned."""
    block, lane = np.divmod(indices.astype(np.uint64), DRAWS_PER_BLOCK)
    lower, upper = philox(block, np.array([seed], np.uint64), np.array([offset], np.uint64))
    return np.asarray(np.where(lane < 4, lower, upper) >> (lane % 4 * 16)).astype(np.uint16)
