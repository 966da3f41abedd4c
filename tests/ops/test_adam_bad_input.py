"""Each bad call names its argument, and writes nothing."""

import math
import warnings

import pytest
import torch

import phi
from tests.adam_support import adam_arguments, assert_state, cloned, expected_step
from tests.support import same_bits


def nested(_):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.nested.nested_tensor([torch.ones(3), torch.ones(2)])


def compressed(arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return arguments["grad"].to_sparse_csr()


def freed(arguments, row):
    buffer = arguments["moment1"].repeat(2, 1, 1)
    view = buffer[row]
    buffer.untyped_storage().resize_(0)
    return view


# The argument, its value or a function of the good arguments, and what the message must say.
BAD = [
    ("gard", 1.0, "unknown argument 'gard'; did you mean 'grad'"),
    ("outputs", ["param"], "did you mean 'param_out'"),
    ("outputs", 3, "list of outputs"),
    ("grad", None, "grad is missing"),
    ("grad", 1.0, "grad must be a tensor"),
    ("grad", [1.0, 2.0], "grad: expected a torch tensor"),
    ("grad", lambda a: a["grad"][:1], r"grad has dims \(1, 3\), but param has \(4, 3\)"),
    ("moment2", lambda a: a["moment2"].T, "moment2 has dims"),
    ("grad", lambda a: a["grad"].double(), "grad is float64; expected float32"),
    ("moment1", lambda a: a["moment1"].half(), "moment1 is float16"),
    ("moment2", lambda a: a["moment2"].bfloat16(), "moment2 is bfloat16, but moment1 is float32"),
    ("master_param", lambda a: a["param"].double(), "master_param is float64"),
    *(("beta1", value, "beta1 is") for value in (1.0, -0.1, math.nan, "high", None)),
    ("beta2", 1, "beta2 is 1: input should be less than 1"),
    ("beta1", torch.tensor(0.9), "beta1 is an attribute"),
    *(("learning_rate", value, "learning_rate is") for value in (-1e-3, math.nan, math.inf, True, 1j)),
    *((name, value, f"{name} is") for name in ("epsilon", "coeff", "lr_ratio") for value in (-1e-8, math.nan)),
    ("amsgrad", True, "amsgrad=True needs moment2_max"),
    ("amsgrad", "perhaps", "amsgrad is 'perhaps'"),
    ("multi_precision", True, "multi_precision=True needs master_param"),
    ("beta1_pow", lambda a: a["beta1_pow"].repeat(2), "beta1_pow has dims .2,.; expected one element"),
    ("learning_rate", lambda a: a["beta1_pow"].repeat(2), "learning_rate has dims"),
    ("skip_update", lambda a: a["grad"] > 0, "skip_update has dims"),
    ("skip_update", lambda a: a["beta1_pow"] * 0, "skip_update is float32; expected bool"),
    ("beta2_pow", 0.5, "beta2_pow is written in place, but is a Python number"),
    ("beta2_pow", 1.0, "beta2_pow is 1.0"),
    ("beta2_pow", lambda a: a["beta2_pow"].half(), "beta2_pow is written in place, but is float16"),
    ("beta2_pow", lambda a: a["beta2_pow"].long(), "beta2_pow is int64"),
    ("moment1", lambda a: a["moment1"][:1].expand(4, 3), "moment1 is written in place, but overlaps itself"),
    ("moment1", lambda a: a["moment1"].as_strided((4, 3), (2, 1)), "overlaps itself"),
    ("moment2", lambda a: a["moment1"], "moment1 is written in place, but overlaps moment2"),
    ("grad", lambda a: a["param"], "param is written in place, but overlaps grad"),
    ("grad", lambda a: a["param"].view(3, 4).T, "overlaps grad"),
    ("beta2_pow", lambda a: a["beta1_pow"], "overlaps beta2_pow"),
    ("learning_rate", lambda a: a["moment2"][3, 2], "overlaps learning_rate"),
    ("moment1", lambda a: a["moment1"].to_sparse(), "moment1: a sparse"),
    ("grad", compressed, "grad: a sparse"),
    ("grad", lambda a: a["grad"].to("meta"), "grad: a meta tensor"),
    ("grad", nested, "grad: a nested"),
    ("grad", lambda a: torch.nested.as_nested_tensor([a["grad"]], layout=torch.jagged), "grad: a nested"),
    ("grad", lambda a: a["grad"].view((1,) * 15 + (4, 3)), "grad: a tensor has at most 16 dimensions, not 17"),
    ("moment1", lambda a: freed(a, 0), "moment1 has no memory"),
    ("grad", lambda a: freed(a, 1), "grad has no memory"),
]


@pytest.mark.parametrize(("name", "value", "message"), BAD, ids=[f"{row[0]}-{i}" for i, row in enumerate(BAD)])
def test_is_refused_with_nothing_written(device, name, value, message):
    good = adam_arguments((4, 3), device)
    phi.run("adamw_", **good)  # a cached plan must not let the bad call through
    bad = good | {name: value(good) if callable(value) else value}
    tensors = [key for key, each in good.items() if torch.is_tensor(each)]
    before, versions = cloned(good), [good[key]._version for key in tensors]
    for _ in range(2):
        with pytest.raises(phi.InvalidArgumentError, match=f"^adamw_: .*{message}"):
            phi.run("adamw_", **bad)
    assert all(same_bits(good[key], before[key]) for key in tensors)
    assert [good[key]._version for key in tensors] == versions


def test_adam_has_no_decay_attributes():
    with pytest.raises(phi.InvalidArgumentError, match="unknown argument 'coeff'"):
        phi.run("adam", **adam_arguments((2,), "cpu"), coeff=0.1)


def test_integer_params_find_no_kernel():
    arguments = adam_arguments((2,), "cpu", torch.int32)
    with pytest.raises(phi.NotFoundError, match=r"(?s)\(adamw, CPU, NCHW, int32\).*adamw_reference.*not int32"):
        phi.run("adamw", **arguments)


def test_tensors_on_two_gpus():
    arguments = adam_arguments((2,), "cpu")
    arguments |= {name: phi.TensorMeta((2,), "float32", "gpu:0") for name in ("param", "grad", "moment1")}
    with pytest.raises(phi.InvalidArgumentError, match="param is on gpu:0 but moment2 is on gpu:1"):
        phi.explain("adamw", **arguments | {"moment2": phi.TensorMeta((2,), "float32", "cuda:1")})


def test_out_of_place_inputs_may_overlap(device):
    arguments = adam_arguments((4, 3), device)
    arguments |= {"grad": arguments["param"], "moment1": arguments["moment2"][:1].expand(4, 3)}
    assert_state(phi.run("adamw", **arguments), expected_step(arguments))
