"""What `adam` and `adamw` compute, against float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import phi
from tests.adam_support import PRECISIONS, STATE, adam_arguments, assert_state, cloned, expected_step, fresh_arguments
from tests.support import FLOATS, copies, on_host, same_bits, traced


def step_both_ways(op, arguments):
    """Check a step out of place and then in place, and that the two agree in every bit."""
    before, expected = cloned(arguments), expected_step(arguments, op)
    result = phi.run(op, **arguments)
    assert_state(result, expected)
    assert all(same_bits(arguments[name], before[name]) for name in (*expected, "grad"))

    written = phi.run(f"{op}_", **arguments)
    for name in STATE:
        assert getattr(written, f"{name}_out") is arguments.get(name)
        if name in expected:
            assert same_bits(getattr(result, f"{name}_out"), arguments[name]), name
        else:
            assert getattr(result, f"{name}_out") is None
    return result


@pytest.mark.parametrize("dims", [(3, 70), (3, 1400)], ids=["one_block", "many_blocks"])
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_precision(device, precision, amsgrad, dims):
    step_both_ways("adamw", adam_arguments(dims, device, amsgrad=amsgrad, coeff=0.3, **PRECISIONS[precision]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_adam_does_not_decay(device, dtype):
    step_both_ways("adam", adam_arguments((70,), device, dtype))


@pytest.mark.parametrize(
    "dims", [(), (0,), (3, 0, 2), (1,), (4095,), (4096,), (4097,), (5120,), (16385,), (1,) * 15 + (2,)]
)
def test_sizes(device, dims):
    step_both_ways("adamw", adam_arguments(dims, device))


@given(
    numel=st.integers(0, 6000),
    precision=st.sampled_from(["float32", "float64", "bfloat16_master"]),
    options=st.fixed_dictionaries(
        {
            "learning_rate": st.floats(0, 0.1),
            "beta1": st.floats(0, 0.99),
            "beta2": st.floats(0, 0.9999),
            "epsilon": st.floats(0, 0.1),
            "lr_ratio": st.floats(0, 1),
            "coeff": st.floats(0, 1),
            "amsgrad": st.booleans(),
            "with_decay": st.booleans(),
            "lazy_mode": st.booleans(),
            "use_global_beta_pow": st.booleans(),
        }
    ),
)
def test_random_options(device, numel, precision, options):
    torch.manual_seed(numel)
    arguments = adam_arguments((numel,), device, **PRECISIONS[precision], **options)
    # An update that dwarfs the weight would be checked to the weight's precision, so keep it near 1.
    arguments["moment1"] *= 0.1 * (1 - options["beta1"])
    expected = expected_step(arguments)
    phi.run("adamw_", **arguments)
    assert_state(arguments, expected)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("op", ["adam", "adamw"])
def test_follows_torchs_optimizer(device, op, amsgrad):
    param = torch.randn(50, dtype=torch.float64, device=device)
    twin = param.clone()
    optimizer = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[op]([twin], 0.01, amsgrad=amsgrad, foreach=False)
    state = fresh_arguments(param, powers=torch.float64, moment2_max=torch.zeros_like(param), amsgrad=amsgrad)
    for step in range(20):
        twin.grad = torch.randn_like(param) * 0.1**step
        optimizer.step()
        phi.run(f"{op}_", grad=twin.grad, learning_rate=0.01, **state)
    torch.testing.assert_close(param, twin, rtol=1e-12, atol=1e-13)


def test_inputs_go_by_position_and_outputs_come_in_order(device):
    arguments = adam_arguments((5,), device)
    first = [arguments[name] for name in ("param", "grad", "learning_rate", "moment1", "moment2")]
    result = phi.run("adamw", *first, None, arguments["beta1_pow"], arguments["beta2_pow"])
    assert result._fields == tuple(f"{name}_out" for name in STATE)
    assert_state(result, expected_step(arguments))


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("form", ["tensor", "host", "number", "numpy_number"])
@pytest.mark.parametrize("numel", [1500, 4500])
def test_skip_update(device, form, skip, numel):
    flag = {
        "tensor": torch.tensor([skip], device=device),
        "host": on_host(torch.tensor(skip)),
        "number": skip,
        "numpy_number": np.bool_(skip),
    }[form]
    arguments = adam_arguments((numel,), device, torch.bfloat16, master=True, amsgrad=True, skip_update=flag)
    arguments["param"] += 1  # a skipped step must not even round the master copy into it
    if skip:
        arguments["grad"][::2] = math.nan
    before = cloned(arguments)
    step_both_ways("adamw", arguments)
    assert [same_bits(arguments[name], before[name]) for name in STATE] == [skip] * len(STATE)


@pytest.mark.parametrize("skip", [None, True, False])
@pytest.mark.parametrize(
    "hosted", [("learning_rate",), ("beta1_pow",), ("beta1_pow", "beta2_pow", "learning_rate"), ()], ids=str
)
def test_scalars_are_used_where_they_are(gpu, hosted, skip):
    arguments = adam_arguments((3000,), gpu, learning_rate=torch.tensor(0.05, dtype=torch.float64, device=gpu))
    arguments |= {name: on_host(arguments[name]) for name in hosted}
    arguments["skip_update"] = None if skip is None else torch.tensor(skip, device=gpu)
    expected, plan = expected_step(arguments), phi.explain("adamw", **arguments)
    assert plan.outputs["beta1_pow_out"].place == ("cpu" if "beta1_pow" in hosted else "gpu:0")
    assert_state(phi.run("adamw", **arguments), expected)
    assert traced("adamw_", **arguments)[1] == copies(plan) == []
    assert_state(arguments, expected)


def test_powers_may_be_numbers_where_nothing_is_written_back(device):
    arguments = adam_arguments((9,), device, beta1_pow=0.9**3, beta2_pow=0.999**3)
    result = phi.run("adamw", **arguments)
    assert result.beta1_pow_out.dtype == torch.float64
    assert_state(result, expected_step(arguments))

    arguments["use_global_beta_pow"] = True
    expected = expected_step(arguments)
    assert phi.run("adamw_", **arguments).beta1_pow_out == 0.9**3
    assert_state(arguments, expected)


def test_unused_state_is_passed_through_and_not_written(device):
    arguments = adam_arguments((40,), device, torch.float16, master=True, amsgrad=True)
    arguments |= {"multi_precision": False, "amsgrad": False, "use_global_beta_pow": True}
    arguments["master_param"] += 5
    unused = ("master_param", "moment2_max", "beta1_pow", "beta2_pow")
    versions = [arguments[name]._version for name in unused]
    result = step_both_ways("adamw", arguments)
    assert [arguments[name]._version for name in unused] == versions
    assert all(getattr(result, f"{name}_out").data_ptr() != arguments[name].data_ptr() for name in unused)


@pytest.mark.parametrize(
    "rate", [torch.tensor(0.05), torch.tensor([[0.0625]]).bfloat16(), 1, np.float32(0.05)], ids=str
)
def test_rates_of_other_types(device, rate):
    rate = rate.to(device) if torch.is_tensor(rate) else rate
    step_both_ways("adamw", adam_arguments((9,), device, learning_rate=rate, lr_ratio=0.05))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_float64_powers_keep_their_dtype(device, dtype):
    powers = {name: torch.tensor(0.5, dtype=torch.float64, device=device) for name in ("beta1_pow", "beta2_pow")}
    result = step_both_ways("adamw", adam_arguments((9,), device, dtype, **powers))
    assert result.beta2_pow_out.item() == 0.5 * 0.999


def test_powers_advance_in_float64_and_keep_denormals(device):
    arguments = adam_arguments((1,), device)
    for start in (0.123456789, 1e-39, 5.6e-45):
        arguments["beta1_pow"].fill_(start)
        before = arguments["beta1_pow"].item()
        phi.run("adamw_", **arguments)
        assert arguments["beta1_pow"].item() == float(np.float32(0.9 * before)) > 0


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_inf_propagate(device, dtype):
    arguments = adam_arguments((8,), device, dtype, moments=dtype, amsgrad=True)
    arguments["grad"][:3] = torch.tensor([math.nan, math.inf, -math.inf])
    arguments["moment2_max"][3] = math.nan
    arguments["param"][4] = math.inf
    expected = expected_step(arguments)
    phi.run("adamw_", **arguments)
    assert_state(arguments, expected)
    assert arguments["param"].isfinite().tolist() == [False] * 3 + [True, False] + [True] * 3
    assert arguments["moment2_max"][0].isnan(), "a new NaN is stored, as in Paddle"
    assert arguments["moment2_max"][3] == arguments["moment2"][3], "a stored NaN is dropped, as in Paddle"


def test_float64_is_rounded_to_bfloat16_once(device):
    """These lie just past a tie, by less than float32 holds. With beta1 = 0, moment1 becomes the grad."""
    tie, nudge = 1 + 2**-8, 2**-40
    arguments = adam_arguments((5,), device, torch.float64, moments=torch.bfloat16, beta1=0.0)
    arguments["grad"] = torch.tensor(
        [tie + nudge, -tie - nudge, tie, tie + 2**-7 - nudge, 1e300], dtype=torch.float64, device=device
    )
    phi.run("adamw_", **arguments)
    assert arguments["moment1"].tolist() == [1 + 2**-7, -1 - 2**-7, 1, 1 + 2**-7, math.inf]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_master_copy_rounds_to_param_as_torch_does(device, dtype):
    """Every half value's upper neighbourhood: ties, denormals and overflow."""
    values = torch.arange(0, 2**16, 7).to(torch.int16).view(dtype).float()
    values = values[values.isfinite()].view(torch.int32)
    master = torch.cat([values + step for step in (1 << 12, (1 << 12) + 1, 1 << 15)]).view(torch.float32).to(device)
    arguments = adam_arguments(master.shape, device, dtype, master=True, learning_rate=0.0) | {"master_param": master}
    result = phi.run("adamw", **arguments)
    assert torch.equal(result.master_param_out, master)
    assert torch.equal(result.param_out, master.to(dtype))


def test_only_the_wanted_outputs_are_written(device):
    arguments = adam_arguments((9,), device)
    before, expected = cloned(arguments), expected_step(arguments)
    result = phi.run("adamw_", **arguments, outputs=["moment2_out", "beta1_pow_out"])
    assert result.param_out is None
    assert_state(arguments, {name: expected[name] for name in ("moment2", "beta1_pow")})
    assert all(same_bits(arguments[name], before[name]) for name in ("param", "moment1", "beta2_pow"))


def test_numpy_state_is_stepped_where_it_lies():
    arguments = adam_arguments((4, 5), "cpu")
    expected = expected_step(arguments)
    arrays = {name: value.numpy() if torch.is_tensor(value) else value for name, value in arguments.items()}
    assert isinstance(phi.run("adamw", **arrays).param_out, np.ndarray)
    result, made = traced("adamw_", **arrays)
    assert result.param_out is arrays["param"]
    assert made == []
    assert_state(arguments, expected)


def test_gpu_kernel_declares_its_overrides():
    def meta(dtype, dims=(8,), place="gpu:0"):
        return phi.TensorMeta(dims, dtype, place)

    plan = phi.explain(
        "adamw",
        param=meta("float16"),
        grad=meta("float16"),
        learning_rate=meta("float32", (1,), "cpu"),
        moment1=meta("bfloat16"),
        moment2=meta("bfloat16"),
        beta1_pow=meta("float16", (1,), "cpu"),
        beta2_pow=meta("float64", (1,)),
    )
    assert plan.kernel.name == "adamw_triton"
    assert plan.input_overrides == {
        "learning_rate": phi.Arg("float64", "ALL_BACKEND"),
        **dict.fromkeys(("beta1_pow", "beta2_pow", "skip_update"), phi.Arg(backend="ALL_BACKEND")),
    }
    assert plan.output_overrides["master_param_out"].dtype == "float32"
    assert plan.output_overrides["beta1_pow_out"].backend == "UNDEFINED"
    assert [(each.argument, each.kind, each.target.place) for each in plan.transforms] == [
        ("learning_rate", "dtype", "cpu")
    ]
    assert plan.outputs["moment1_out"] == meta("bfloat16")
    assert plan.outputs["beta1_pow_out"] == meta("float32", (1,), "cpu")
    assert plan.outputs["beta2_pow_out"] == meta("float64", (1,))


def test_built_in_kernel_stays_callable(device):
    arguments = adam_arguments((9,), device)
    expected, kernel = expected_step(arguments), phi.explain("adamw_", **arguments).kernel
    wrapped = {name: phi.DenseTensor(value) if torch.is_tensor(value) else value for name, value in arguments.items()}
    wrapped |= {f"{name}_out": wrapped[name] for name in expected}
    longer = torch.ones(18, device=device)
    for name in ("grad", "param_out"):
        for bad in (phi.DenseTensor(longer[::2]), phi.DenseTensor(longer[:3]), longer[:9]):
            with pytest.raises(phi.InvalidArgumentError, match=name):
                kernel(**wrapped | {name: bad})
    kernel(**wrapped)
    assert_state(arguments, expected)


@pytest.mark.parametrize(
    ("backend", "elsewhere", "refused"),
    [("CPU", "beta1_pow", True), ("GPU", "moment1", True), ("GPU", "beta1_pow", False)],
)
def test_a_direct_call_takes_other_places_only_where_the_kernel_says_so(gpu, backend, elsewhere, refused):
    arguments = adam_arguments((1,), gpu)
    expected = expected_step(arguments)
    kernel = next(each for each in phi.list_kernels("adamw") if each.backend == backend)
    wrapped = dict(arguments)
    for name in (*expected, "grad"):
        hosted = (name == elsewhere) == (backend == "GPU")
        wrapped[name] = phi.DenseTensor(on_host(arguments[name]) if hosted else arguments[name])
    outputs = {f"{name}_out": wrapped[name] for name in expected}
    if refused:
        with pytest.raises(phi.InvalidArgumentError, match=f"{elsewhere} is .*{backend} memory"):
            kernel(**wrapped, **outputs)
    else:
        kernel(**wrapped, **outputs)
        assert_state({name: wrapped[name].data for name in expected}, expected)
