import math

import pytest
import torch

import phi
from tests.dropout_support import FORWARD, GRADIENT

X, INTEGERS, PAIR = torch.ones(3, 4), torch.ones(3, 4, dtype=torch.int32), torch.tensor([1, 2])
SHARED = [
    ({"dropout_prob": -0.1}, "dropout_prob is -0.1.*greater than or equal to 0"),
    ({"dropout_prob": 1.5}, "dropout_prob is 1.5.*less than or equal to 1"),
    ({"dropout_prob": math.nan}, "dropout_prob is nan"),
    ({"act_method": "gelu_"}, "unknown activation 'gelu_'; expected one of: gelu, fast_gelu, relu, identity"),
    ({"act_method": torch.relu}, "unknown activation"),
    ({"bias": torch.ones(3)}, r"bias has dims \(3,\).*expected \(4,\) or \(1, 4\)"),
    ({"bias": torch.ones(1)}, "bias has dims"),
    ({"bias": X}, "bias has dims"),
    ({"bias": INTEGERS[0]}, "bias is int32"),
    ({"bias": 1.0}, "bias must be a tensor"),
    ({"src": X.long()}, "src is int64; expected float32"),
    ({"seed_offset": PAIR.int()}, "seed_offset is int32"),
    ({"seed_offset": PAIR[:1]}, r"expected int64 of dims \(2,\)"),
]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *SHARED,
        ({"src": INTEGERS}, "src is int32, so it needs dequant_out_scale"),
        ({"dequant_out_scale": X[0]}, "dequant_out_scale is for an int32 src"),
        ({"src": INTEGERS, "dequant_out_scale": torch.ones(3)}, "dequant_out_scale has dims"),
        ({"src": INTEGERS, "dequant_out_scale": X[0].half()}, "dequant_out_scale is float16; expected float32"),
        ({"quant_max_bound": 128}, "quant_max_bound is 128.*less than or equal to 127"),
        ({"quant_min_bound": -129}, "quant_min_bound is -129.*greater than or equal to -128"),
        ({"quant_min_bound": math.nan}, "quant_min_bound is nan"),
        ({"quant_min_bound": 5, "quant_max_bound": 4}, "above quant_max_bound"),
        ({"quant_round_type": 2}, "quant_round_type is 2"),
        ({"quant_next_in_scale": math.inf}, "quant_next_in_scale is inf"),
        ({"seed": 2**64}, "seed is 18446744073709551616"),
        ({"seed": 1.5}, "seed is 1.5"),
        ({"seed": PAIR}, "seed is an attribute"),
        ({"offset": 4}, "offset is 4, but there is no seed"),
        ({"seed": 0, "seed_offset": PAIR}, "not both"),
        ({"src": X.clone().requires_grad_(), "quant_next_in_scale": 1}, "a quantised call has no gradient"),
        ({"src": INTEGERS, "dequant_out_scale": X[0], "bias": torch.ones(4, requires_grad=True)}, "no gradient"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_forward(change, message):
    state = torch.get_rng_state()
    with pytest.raises(phi.InvalidArgumentError, match=f"^{FORWARD}: .*{message}"):
        phi.run(FORWARD, **{"src": X} | change)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *SHARED,
        ({"seed_offset": None}, "in training it needs the forward call's mask, or its seed_offset_out"),
        ({"mask": X.T.byte()}, r"mask has dims \(4, 3\), but src has \(3, 4\)"),
        ({"mask": X}, "mask is float32; expected uint8 or bool"),
        ({"dout": X[0]}, "dout has dims"),
        ({"src": INTEGERS}, "src is int32"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_gradient(change, message):
    with pytest.raises(phi.InvalidArgumentError, match=f"^{GRADIENT}: .*{message}"):
        phi.run(GRADIENT, **{"dout": X, "src": X, "seed_offset": PAIR} | change)


def test_an_activation_in_any_letter_case():
    assert phi.run(FORWARD, -X, act_method=" ReLU", is_test=True).dst.count_nonzero() == 0
