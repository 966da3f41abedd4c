import math

import pytest
import torch

import phi
from tests.dropout_support import ACTIVATIONS, FORWARD, GRADIENT, exact_results
from tests.support import FLOATS
from tests.view_support import widened

GELUS = ["gelu", "fast_gelu"]


def value_and_slope(z, activation):
    options = {"act_method": activation, "is_test": True}
    return phi.run(FORWARD, z, **options).dst, phi.run(GRADIENT, torch.ones_like(z), z, **options).dx


def assert_within_a_unit(z, activation, absolute):
    limits = torch.finfo(z.dtype)
    for got, exact in zip(
        value_and_slope(z, activation), exact_results(z, None, torch.ones_like(z), 1, activation), strict=True
    ):
        unit = limits.eps * exact.abs().clamp(min=limits.tiny).log2().floor().exp2()
        assert ((widened(got) - exact).abs() <= unit.clamp(min=absolute)).all()


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("activation", GELUS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_value(dtype, activation, device):
    z = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    assert_within_a_unit(z[z.isfinite()], activation, absolute=2**-21)


@pytest.mark.parametrize("activation", GELUS)
@pytest.mark.parametrize(("dtype", "absolute"), [(torch.float32, 5e-7), (torch.float64, 3e-14)])  # torch cancels
def test_wide_types(dtype, absolute, activation, device):
    z = torch.cat((torch.linspace(-12, 12, 4001, dtype=dtype), torch.linspace(-40, 40, 801, dtype=dtype)))
    assert_within_a_unit(z.to(device), activation, absolute)


def test_gelu_keeps_its_digits_in_the_tail(device):
    for dtype, last, tolerance in ((torch.float32, 6, 2e-3), (torch.float64, 37, 1e-12)):
        z = torch.linspace(-last, -0.01, 200, dtype=dtype, device=device)
        exact = torch.tensor([x * math.erfc(-x / math.sqrt(2)) / 2 for x in z.tolist()], dtype=torch.float64)
        torch.testing.assert_close(widened(value_and_slope(z, "gelu")[0]), exact, rtol=tolerance, atol=0)


@pytest.mark.parametrize("activation", GELUS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_large_inputs_of_either_sign_give_no_nan(dtype, activation, device):
    largest = torch.finfo(dtype).max
    large = torch.logspace(math.log10(40), math.log10(largest), 500, dtype=torch.float64).clamp(max=largest)
    z = torch.cat((large, -large)).to(device, dtype)
    value, slope = value_and_slope(z, activation)
    assert torch.equal(value, z.relu())
    assert torch.equal(slope, (z > 0).to(dtype))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_inf_and_zero(activation, device):
    value, slope = value_and_slope(torch.tensor([math.nan, math.inf, 0], device=device), activation)
    assert value[0].isnan()
    assert value[1:].tolist() == [math.inf, 0]
    assert slope[0].isnan() == (activation in GELUS)
    assert slope[2].item() == pytest.approx({"relu": 0, "identity": 1}.get(activation, 0.5), abs=1e-7)
