import itertools

import numpy as np
import pytest
import torch

import phi
from phi.kernels.lowering.philox import philox
from tests.dropout_support import FORWARD, expected_mask, philox_words
from tests.support import threads

ONES = 0xFFFFFFFF
# The counter, the key and the result, as published with Random123.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((ONES, ONES, ONES, ONES), (ONES, ONES), (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


def mask_of(dims, device="cpu", **options):
    return phi.run(FORWARD, torch.zeros((), device=device).expand(dims), outputs="mask", **options).mask.cpu()


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_philox_gives_the_known_answers(counter, key, answer):
    block, offset, seed = np.array([*counter, *key], "<u4").view("<u8").reshape(3, 1)
    assert tuple(np.concatenate(philox(block, seed, offset)).view("<u4")) == answer
    assert philox_words(counter, key) == answer


def test_each_kernel_draws_the_first_known_answer(device):
    for lane, draw in enumerate(np.array(KNOWN_ANSWERS[0][2], "<u4").view("<u2").tolist()):
        kept = [mask_of((8,), device, seed=0, dropout_prob=lowest / 2**16)[lane] for lowest in (draw, draw + 1)]
        assert kept == [1, 0]


@pytest.mark.parametrize(("seed", "offset"), [(2**64 - 1, 2**63 + 5), (-(2**63), -1), (2**53 + 1, 2**32)])
def test_every_bit_of_the_seed_and_offset_counts_in_any_form(seed, offset, device):
    src, expected = torch.zeros(5, 13, device=device), expected_mask((5, 13), 0.5, seed, offset)
    _, mask, pair = phi.run(FORWARD, src, seed=seed, offset=offset)
    assert [each % 2**64 for each in pair.tolist()] == [seed % 2**64, offset % 2**64]
    assert torch.equal(mask.cpu(), expected)
    for given in (pair, pair.repeat_interleave(3)[1::3], torch.cat((pair, pair.flip(0), pair))[::2][:2]):
        _, mask, used = phi.run(FORWARD, src, seed_offset=given)
        assert torch.equal(used, pair)
        assert used.data_ptr() != given.data_ptr()
        assert torch.equal(mask.cpu(), expected)
        assert torch.equal(mask_of((65,), device, seed_offset=given), expected.flatten())


def test_the_mask_is_the_same_for_any_thread_count(isa):
    for count in (1, 3):
        with threads(count):
            assert torch.equal(mask_of((301, 333), seed=9), expected_mask((301, 333), 0.5, 9))


@pytest.mark.cuda
def test_indices_past_32_bits(gpu):
    rows, width = 2**20 + 1, 4104
    mask = phi.run(FORWARD, torch.zeros(width, device=gpu).expand(rows, width), seed=4, outputs="mask").mask
    assert torch.equal(mask[-1].cpu(), expected_mask((width,), 0.5, 4, start=(rows - 1) * width))


def test_without_a_seed_it_follows_torchs_generator(device):
    def two_calls():
        torch.manual_seed(11)
        return [phi.run(FORWARD, torch.zeros(200, device=device)) for _ in range(2)]

    first, second = two_calls()
    assert not torch.equal(first.mask, second.mask)
    assert torch.equal(first.mask.cpu(), expected_mask((200,), 0.5, *first.seed_offset_out.tolist()))
    assert all(map(torch.equal, (*first, *second), itertools.chain(*two_calls())))


def test_a_seed_or_test_mode_leaves_the_generator_alone():
    before = torch.get_rng_state()
    for options in ({"seed": 1}, {"seed_offset": torch.tensor([1, 2])}, {"is_test": True}):
        phi.run(FORWARD, torch.zeros(3), **options)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("rate", [2**-16, 0.001, 0.1, 0.5, 0.9, 0.9999])
def test_keep_rate(rate):
    count = 1 << 22
    kept = mask_of((count,), seed=1, dropout_prob=rate).sum().item() / count
    assert abs(kept - (1 - rate)) < 2**-17 + 5 * (rate * (1 - rate) / count) ** 0.5


def test_rows_columns_offsets_and_seeds_are_independent():
    def signs(seed, offset):
        return 2.0 * mask_of((512, 512), seed=seed, offset=offset) - 1

    base = signs(1, 0)
    others = [signs(2, 0), signs(1 + 2**32, 0), signs(1, 1), signs(1, 2**32), signs(0, 1)]
    for other, shift in itertools.product(others, (0, 1, 8, -8, 512)):  # an offset is no shift along one stream
        assert abs((base * other.flatten().roll(shift).view_as(base)).sum()) < 5 * 512
    for lines in (base, base.T):
        assert (lines @ lines.T).fill_diagonal_(0).abs().max() < 5.5 * 512**0.5
        assert lines.sum(0).abs().max() < 5 * 512**0.5
