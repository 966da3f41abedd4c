"""Random draws for the loops: the stream of `lowering/philox.py`, with as few Philox calls as the strides allow.

One call gives eight draws, and a thread makes those of its own elements. If the width is no multiple of 8 and the rows
cannot be folded, rows start within a call's draws. Each group of 8 or 16 then takes one more call, and passes through
shared memory.
"""

import triton
import triton.language as tl

from phi.kernels.gpu.loops.tile_addresses import access_of, group_offsets
from phi.kernels.lowering import philox

_ROUNDS, _BLOCK = tl.constexpr(philox.ROUNDS), tl.constexpr(philox.DRAWS_PER_BLOCK)
_MULTIPLIER_0, _MULTIPLIER_1 = map(tl.constexpr, philox.MULTIPLIERS)
_KEY_STEP_0, _KEY_STEP_1 = map(tl.constexpr, philox.KEY_STEPS)


@triton.jit
def draw_tile(
    seed: tl.tensor, offset: tl.tensor, axes: tl.tuple, at: tl.tuple, stream: tl.constexpr, nest: tl.constexpr
) -> tl.tensor:
    """Members by columns. A group starts at a multiple of the access's vector, so it may reach into one more block."""
    access: tl.constexpr = access_of(nest, stream)
    first = group_offsets(axes, at, stream, nest)
    words: tl.tuple = ()
    for i in tl.static_range((2 * _BLOCK - 1 + access.drawn - access.vector) // _BLOCK):
        words += _philox(((first >> 3) if nest.wide else (first.to(tl.uint32) >> 3)) + i, seed, offset)
    if access.vector < 8:
        words = _skip_words(words, first & 4 != 0, 2)
    if access.vector < 4:
        words = _skip_words(words, first & 2 != 0, 1)
    odd = first & 1 != 0
    if access.drawn == 1:
        draws = tl.where(odd, words[0] >> 16, words[0] & 0xFFFF)
    else:
        if access.vector == 1:
            words = _skip_half_a_word(words, odd)
        if access.vector == 1 and access.drawn >= 4:  # other threads need these, and each join is an exchange
            pairs: tl.tuple = ()
            for i in tl.static_range(access.drawn // 4):
                pairs += (words[2 * i].to(tl.uint64) | words[2 * i + 1].to(tl.uint64) << 32,)
            fours = tl.reshape(_in_turns(pairs, 0, 1, len(pairs)), (first.shape[0], first.shape[1] * len(pairs), 1))
            draws = (fours >> (16 * tl.arange(0, 4)).to(tl.uint64)[None, None, :]).to(tl.uint16)
        else:
            whole = _in_turns(words, 0, 1, access.drawn // 2)
            draws = tl.join(whole & 0xFFFF, whole >> 16)
        draws = tl.reshape(draws, (first.shape[0], first.shape[1] * access.drawn))
    if access.transposed:
        draws = tl.trans(draws)
    return draws


@triton.jit
def draw_run(seed: tl.tensor, offset: tl.tensor, start: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """So many draws in a row, from the start of a block."""
    words = _philox(start // _BLOCK + tl.arange(0, count // _BLOCK), seed, offset)
    whole = _in_turns(words, 0, 1, _BLOCK // 2)
    return tl.reshape(tl.join(whole & 0xFFFF, whole >> 16), (count,))


@triton.jit
def draw_rows(seed: tl.tensor, offset: tl.tensor, starts: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """The same for each of a column of starts."""
    words = _philox((starts >> 3) + tl.arange(0, count // _BLOCK)[None, :], seed, offset)
    whole = _in_turns(words, 0, 1, _BLOCK // 2)
    return tl.reshape(tl.join(whole & 0xFFFF, whole >> 16), (starts.shape[0], count))


@triton.jit
def draw_each(seed: tl.tensor, offset: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """For any indices, with a Philox call for each."""
    words = _philox(indices >> 3, seed, offset)
    word = _skip_words(_skip_words(words, indices & 4 != 0, 2), indices & 2 != 0, 1)[0]
    return tl.where(indices & 1 != 0, word >> 16, word & 0xFFFF)


@triton.jit
def _philox(block: tl.tensor, seed: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """Each product is one wide multiplication, where Triton's own Philox has two."""
    word_0, word_1 = _halves(block.to(tl.int64))
    word_2, word_3 = _halves(offset)
    key_0, key_1 = _halves(seed)
    for _ in tl.static_range(_ROUNDS):
        low_0, high_0 = _halves(word_0.to(tl.uint64) * _MULTIPLIER_0)
        low_1, high_1 = _halves(word_2.to(tl.uint64) * _MULTIPLIER_1)
        word_0, word_1, word_2, word_3 = high_1 ^ word_1 ^ key_0, low_1, high_0 ^ word_3 ^ key_1, low_0
        key_0, key_1 = key_0 + _KEY_STEP_0, key_1 + _KEY_STEP_1
    return word_0, word_1, word_2, word_3


@triton.jit
def _halves(wide: tl.tensor) -> tl.tuple:
    return wide.to(tl.uint32), (wide >> 32).to(tl.uint32)


@triton.jit
def _skip_words(words: tl.tuple, condition: tl.tensor, count: tl.constexpr) -> tl.tuple:
    rest: tl.tuple = ()
    for i in tl.static_range(len(words) - count):
        rest += (tl.where(condition, words[i + count], words[i]),)
    return rest


@triton.jit
def _skip_half_a_word(words: tl.tuple, condition: tl.tensor) -> tl.tuple:
    rest: tl.tuple = ()
    for i in tl.static_range(len(words) - 1):
        rest += (tl.where(condition, (words[i] >> 16) | (words[i + 1] << 16), words[i]),)
    return rest


@triton.jit
def _in_turns(words: tl.tuple, first: tl.constexpr, step: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    """So many words along new last dimensions, in order."""
    if count == 1:
        joined = words[first]
    else:
        joined = tl.join(
            _in_turns(words, first, 2 * step, count // 2), _in_turns(words, first + step, 2 * step, count // 2)
        )
    return joined
