"""The cases with which torch tests its own optimizers, taken from the installed package."""

import copy
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import settings

import phi
from tests.optim_support import give_grads, new_params, params_of, twins_of

pytestmark = pytest.mark.slow  # the import alone takes seconds
DROP_INS = ["SGD", "Adagrad", "RMSprop", "Adadelta", "Adamax", "NAdam", "Adam", "AdamW", "RAdam", "Muon", "SparseAdam"]


@pytest.fixture(scope="module")
def cases():
    """The import would freeze torch's flags and load a profile of hypothesis, for all later tests."""
    before = settings.default
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal import common_optimizers
    settings.register_profile("before_torchs", before)
    settings.load_profile("before_torchs")
    return common_optimizers


@pytest.fixture(params=DROP_INS)
def info(request, cases):
    return next(each for each in cases.optim_db if each.name == request.param)


def both(info, options, dtype=torch.float64, device="cpu"):
    """torch's takes its plain form."""
    params = new_params(device, dtype, [(4, 6), (7, 3)])
    twins = twins_of(params)
    plain = {key: x for key, x in options.items() if key not in ("foreach", "fused", "capturable")}
    plain |= {"foreach": False} if "foreach" in info.supported_impls else {}
    return getattr(phi.optim, info.name)(params, **copy.deepcopy(options)), info.optim_cls(
        twins, **copy.deepcopy(plain)
    )


def step(info, *optimizers, sparse=False):
    give_grads(*map(params_of, optimizers))
    for optimizer in optimizers:
        for param in params_of(optimizer) if sparse or info.only_supports_sparse_grads else ():
            param.grad[1] = 0
            param.grad = param.grad.to_sparse(1)
        optimizer.step()


def assert_agree(info, ours, theirs, options):
    is_double = params_of(ours)[0].dtype.to_real() is torch.float64
    # torch reckons with a float32 option in float32.
    bound = 1e-10 if is_double and not isinstance(options.get("lr"), torch.Tensor) else 1e-5
    for param, twin in zip(params_of(ours), params_of(theirs), strict=True):
        expected = {"param": twin, **theirs.state.get(twin, {})}
        if info.name in ("SGD", "Muon"):  # which do not count, but keep a count that they have loaded
            expected.pop("step", None)
        got = {"param": param, **ours.state[param]}
        assert got.keys() | {"step"} == expected.keys() | {"step"}, options
        for key, wanted in expected.items():
            # Muon iterates in bfloat16, where the order of a sum shows.
            atol = 0.1 * float(theirs.defaults["lr"]) if (info.name, key) == ("Muon", "param") else bound
            pair = (torch.as_tensor(each).detach().to_dense().cpu() for each in (got[key], wanted))
            torch.testing.assert_close(*pair, rtol=bound, atol=atol, check_dtype=False, msg=f"{key} with {options}")


def run(info, options, steps=7, sparse=False, **where):
    ours, theirs = both(info, options, **where)
    for _ in range(steps):
        step(info, ours, theirs, sparse=sparse)
    assert_agree(info, ours, theirs, options)


def test_every_drop_in_is_listed(cases):
    assert {each.name for each in cases.optim_db} & set(phi.optim.__all__) == set(DROP_INS)


def test_its_inputs_in_float64_on_the_reference_kernels(info):
    with phi.flags(cpu_isa="off"):
        for case in info.optim_inputs_func(device="cpu"):
            run(info, case.kwargs)


def test_its_inputs_with_each_switch(info, cases):
    for case in cases._get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float32, info):
        if case.kwargs.get("differentiable"):
            with pytest.raises(phi.UnsupportedError, match="differentiable"):
                both(info, case.kwargs)
        else:
            run(info, case.kwargs, dtype=torch.float32)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_its_inputs_on_complex_params_and_sparse_grads(info):
    with phi.flags(cpu_isa="off"):
        for case in info.optim_inputs_func(device="cpu"):
            if info.supports_complex:
                run(info, case.kwargs, dtype=torch.cdouble)
            if info.supports_sparse and not case.kwargs.get("weight_decay"):
                run(info, case.kwargs, sparse=True)


@pytest.mark.cuda
def test_its_inputs_on_a_gpu(info):
    for case in info.optim_inputs_func(device="cuda", dtype=torch.float32):
        run(info, case.kwargs, dtype=torch.float32, device="cuda")


def test_its_inputs_load_both_ways(info):
    with phi.flags(cpu_isa="off"):
        for case in info.optim_inputs_func(device="cpu"):
            ours, theirs = both(info, case.kwargs, torch.float32)
            for _ in range(2):
                step(info, ours, theirs)
            from_torch, from_phi = (type(each)(twins_of(params_of(each))) for each in (ours, theirs))
            from_torch.load_state_dict(copy.deepcopy(theirs.state_dict()))
            from_phi.load_state_dict(copy.deepcopy(ours.state_dict()))
            step(info, ours, theirs, from_torch, from_phi)
            assert_agree(info, from_torch, theirs, case.kwargs)
            assert_agree(info, ours, from_phi, case.kwargs)


def test_its_schedulers(info):
    for makers in info.scheduler_inputs:
        optimizers = both(info, {"lr": 0.01}, torch.float32)
        schedules = [make(optimizer) for optimizer in optimizers for make in makers]
        for _ in range(12):
            step(info, *optimizers)
            for schedule in schedules:
                schedule.step(*[1.0] * isinstance(schedule, torch.optim.lr_scheduler.ReduceLROnPlateau))
        assert_agree(info, *optimizers, {})


def test_its_errors(info, cases):
    kind = getattr(phi.optim, info.name)
    for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
        case = error.optimizer_error_input
        params = new_params("cpu", shapes=[(2, 2)]) if case.params is None else case.params
        if info.name == "Muon" and isinstance(params, list) and getattr(params[0], "ndim", 0) > 2:
            assert params_of(kind(params, **case.kwargs))[0] is params[0]  # to phi, a stack of matrices
        elif error.error_on is cases.OptimizerErrorEnum.CONSTRUCTION_ERROR:
            with warnings.catch_warnings(action="error"), pytest.raises(error.error_type, match=error.error_regex):
                kind(params, **case.kwargs)
        else:
            optimizer = kind(params, **case.kwargs)
            before = [param.detach().clone() for param in params_of(optimizer)]
            with pytest.raises(error.error_type):
                optimizer.step()
            assert all(map(torch.equal, params_of(optimizer), before))
            assert not any(optimizer.state.values())
