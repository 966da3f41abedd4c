"""Sparse gradients: in the optimizers, in the ops `adam` and `adamw`, and in a user's rule."""

import copy
import math
import pickle
import weakref
from unittest import mock

import pytest
import torch

import phi
from phi.optim.step import batches
from phi.registry.plan.cache import cache
from tests.adam_support import PRECISIONS, STATE, adam_arguments, assert_state, cloned, expected_step
from tests.optim_support import PHI_OPTIONS, assert_same, everything_of, new_params, params_of, twins_of, widened
from tests.support import copies, same_bits, traced

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
slow = pytest.mark.slow
LAZY = ["SGD", "Adagrad", "SparseAdam"]


def rows_of(param, ids=(4, 1, 4, 0, 4), values=None):
    """An uncoalesced grad."""
    values = torch.randn(len(ids), *param.shape[1:]) if values is None else values
    return torch.sparse_coo_tensor(torch.tensor([ids], dtype=torch.int64), values.to(param.dtype), param.shape).to(
        param.device
    )


def random_rows(param, sparse_dim=1, count=7):
    ids = torch.stack([torch.randint(size, (count,)) for size in param.shape[:sparse_dim]])
    values = torch.randn(count, *param.shape[sparse_dim:], dtype=param.dtype)
    return torch.sparse_coo_tensor(ids, values, param.shape).to(param.device)


def train(optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for param in params_of(optimizer):
            param.grad = random_rows(param)
        optimizer.step()
    return optimizer


def follow(name, groups, grad_of=lambda param, step: random_rows(param), steps=3, **options):
    """Step phi's, and torch's on float64 copies."""
    groups = groups if isinstance(groups[0], dict) else [{"params": groups}]
    options = {"lr": 0.1, **options}
    theirs = getattr(torch.optim, name)(
        [group | {"params": [widened(param).contiguous() for param in group["params"]]} for group in groups],
        **{key: value for key, value in options.items() if key not in (*PHI_OPTIONS, "lazy_mode")},
    )
    ours = getattr(phi.optim, name)(groups, **options)
    pairs = list(zip(params_of(ours), params_of(theirs), strict=True))
    for step in range(steps):
        for param, twin in pairs:
            param.grad = grad_of(param, step)
            twin.grad = None if param.grad is None else widened(param.grad)
            if twin.grad is not None and twin.grad.is_sparse:
                twin.grad = (
                    twin.grad.coalesce() if name in LAZY and not options.get("momentum") else twin.grad.to_dense()
                )
        given = {param: widened(param.grad).to_dense() for param, _ in pairs if param.grad is not None}
        ours.step()
        assert all(torch.equal(widened(param.grad).to_dense(), grad) for param, grad in given.items())
        if "max_grad_norm" in options:
            norm = math.hypot(*(grad.norm() for grad in given.values()))
            assert ours.grad_norm.item() == pytest.approx(norm, rel=1e-5)
            for twin in (twin for param, twin in pairs if param in given):
                twin.grad = twin.grad * min(options["max_grad_norm"] / (norm + 1e-6), 1)
        theirs.step()
    for param, twin in pairs:
        state, bound = ours.state.get(param, {}), 1e-11 if param.dtype is torch.float64 else 2e-5
        for key, wanted in {"master_param": twin, **theirs.state.get(twin, {})}.items():
            got = state.get(key, param) if key == "master_param" else state[key]
            torch.testing.assert_close(widened(got), widened(torch.as_tensor(wanted)), rtol=bound, atol=bound)
    return ours


@pytest.mark.parametrize("name", LAZY)
def test_follows_torch(device, name):
    follow(name, new_params(device, shapes=[(6, 5)]), lambda param, step: rows_of(param, (4, step, 4)), steps=2)


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"maximize": True}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", {"momentum": 0.5, "dampening": 0.3}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.1, "maximize": True}),
        ("SparseAdam", {"betas": (0.5, 0.8), "eps": 0.1, "maximize": True}),
        ("SparseAdam", {"lr": torch.tensor(0.25, dtype=torch.float64)}),
        ("AdamW", {"amsgrad": True}),
    ],
    ids=str,
)
def test_options(name, options, dtype):
    follow(name, new_params("cpu", dtype, [(9, 5), (9, 5)]), steps=5, **options)


@pytest.mark.parametrize("place", ["cpu", pytest.param("gpu", marks=[pytest.mark.gpu, slow])], indirect=True)
@pytest.mark.parametrize(
    ("shape", "sparse_dim"),
    [((9,), 1), ((4, 3), 2), ((5, 2, 3), 1), ((3, 2, 5), 2), ((2, 3, 2), 3), ((5, 1), 1), ((1, 131), 1), ((3, 0), 1)],
    ids=str,
)
def test_shapes(place, shape, sparse_dim):
    follow("SparseAdam", new_params(place, shapes=[shape]), lambda param, _: random_rows(param, sparse_dim, 4), steps=2)


@slow
@pytest.mark.parametrize(("shape", "count"), [((3, 70001), 4), ((5000, 37), 9000)])
def test_wide_rows_and_many_rows(isa, shape, count):
    follow("SparseAdam", new_params("cpu", shapes=[shape]), lambda param, _: random_rows(param, 1, count), eps=0.01)


@pytest.mark.parametrize("place", ["cpu", pytest.param("gpu", marks=[pytest.mark.gpu, slow])], indirect=True)
def test_every_form_of_a_grad(place):
    def grad_of(param, step):
        ids, new = torch.tensor([[4, 0, 1, 0, 4, 0]], device=place), lambda *shape: torch.randn(shape, device=place)
        values = [new(1).expand(3, 5), new(5).expand(3, 5), new(5, 3).T, new(4, 10)[1:, ::2]]
        views = [torch.sparse_coo_tensor(ids[:, ::2], each, param.shape) for each in values]
        return [rows_of(param, ()), rows_of(param).coalesce(), rows_of(param, ()), *views][step]

    follow("SparseAdam", new_params(place, shapes=[(6, 5)]), grad_of, steps=7)


@pytest.mark.parametrize("name", LAZY)
def test_a_real_embedding_with_accumulated_grads(name):
    ours = torch.nn.Embedding(20, 5, padding_idx=0, sparse=True)
    theirs, batches = copy.deepcopy(ours), torch.randint(15, (4, 2, 3, 4))
    for table, module in ((ours, phi.optim), (theirs, torch.optim)):
        optimizer = getattr(module, name)(table.parameters(), lr=0.1)
        for step, (first, second) in enumerate(batches):
            optimizer.zero_grad(set_to_none=step != 2)
            table(first).sum().backward()
            table(second).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize("clipping", [{}, pytest.param({"max_grad_norm": 0.5}, marks=slow)], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adagrad", {"eps": 0.01}),
        pytest.param("SGD", {}, marks=slow),
        pytest.param("SGD", {"momentum": 0.9}, marks=slow),
        pytest.param("Adam", {"eps": 0.01, "weight_decay": 0.1}, marks=slow),
        ("SparseAdam", {"eps": 0.01}),
    ],
    ids=str,
)
def test_grads_that_are_sparse_dense_or_missing_in_turn(name, options, clipping):
    params = new_params("cpu", shapes=[(6, 5)] * 4)
    turns = dict(zip(params, ["ddssdd-sss", "ddddddd-dd", "--ss-sd-ss", "dd-sssd-ds"], strict=True))

    def grad_of(param, step):
        turn = turns[param][step]
        return (
            None if turn == "-" else torch.randn(6, 5) if turn == "d" and name != "SparseAdam" else random_rows(param)
        )

    groups = [{"params": params[:3]}, {"params": params[3:], "lr": 0.5}]
    follow(name, groups, grad_of, steps=10, **options, **clipping)


def test_a_dense_group_may_decay_beside_a_sparse_one():
    table, weight = new_params("cpu", shapes=[(6, 5)] * 2)
    groups = [{"params": [weight], "weight_decay": 0.5}, {"params": [table]}]
    follow("Adagrad", groups, lambda param, _: random_rows(param) if param is table else torch.randn(6, 5))


@slow
@pytest.mark.parametrize("name", LAZY)
def test_clipping_and_skipping(place, name):
    params = new_params(place, shapes=[(6, 5), (7,)])
    optimizer = follow(name, params, lambda param, _: rows_of(param), steps=2, max_grad_norm=0.5, skip_nonfinite=True)
    before = everything_of(optimizer)
    params[1].grad = rows_of(params[1], (2,), torch.tensor([math.inf]))
    optimizer.step()
    assert_same(optimizer, before)


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[1:]], ids=["T", "gaps", "offset"])
def test_a_param_that_is_a_view(view):
    base = torch.randn(7, 9)
    wanted = base.clone()
    follow("SparseAdam", [view(base)])
    view(wanted).copy_(view(base))
    assert same_bits(base, wanted)


@slow
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_a_complex_param(name):
    """Against a dense grad: of a sparse one, torch's Adagrad takes the complex square."""
    param = torch.randn(6, 5, dtype=torch.cfloat)
    twin = param.clone()
    ours, theirs = getattr(phi.optim, name)([param], lr=0.1), getattr(torch.optim, name)([twin], lr=0.1)
    for step in range(3):
        twin.grad = params_of(train(ours, [step]))[0].grad.to_dense()
        theirs.step()
    torch.testing.assert_close(param, twin)


@slow
@pytest.mark.parametrize("name", LAZY)
def test_master_weights(place, name):
    (param,) = new_params(place, torch.bfloat16, [(6, 5)])
    optimizer = follow(name, [param], lambda param, _: rows_of(param), steps=2, lr=1e-3, master_weights=True)
    assert same_bits(param, optimizer.state[param]["master_param"].bfloat16())


@slow
def test_stochastic_rounding_draws_anew_for_each_row_and_step(device):
    param = torch.ones(4, 256, dtype=torch.bfloat16, device=device)
    param.grad = rows_of(param, (0, 1, 3), torch.ones(3, 256))
    optimizer = phi.optim.SGD([param], lr=2**-10, stochastic_rounding=True)
    for _ in range(8):
        optimizer.step()
    units = (1 - param.float()) * 256  # each is the sum of eight draws, which are 1 with a chance of a quarter
    assert units.mean(1).tolist() == pytest.approx([2, 2, 0, 2], rel=0.15)
    assert units.var(1).tolist() == pytest.approx([1.5, 1.5, 0, 1.5], rel=0.3)
    assert len(units.unique(dim=0)) == 4


@slow
@pytest.mark.parametrize("momentum", [0, 0.5])
def test_many_repeats_of_a_bfloat16_row_are_summed_in_float32(place, momentum):
    param = torch.zeros(3, 2, dtype=torch.bfloat16, device=place)
    param.grad = rows_of(param, (1,) * 320, torch.ones(320, 2))
    phi.optim.SGD([param], lr=1.0, momentum=momentum).step()
    assert param[:, 0].tolist() == [0, -320, 0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"weight_decay": 0.1, "momentum": 0.9}),
        ("Adagrad", {"weight_decay": 0.1}),
        *((name, {}) for name in ("RAdam", "NAdam", "Adamax", "Adadelta", "RMSprop", "Lion", "Lamb")),
    ],
    ids=str,
)
def test_a_sparse_grad_is_refused(name, options):
    for module in (phi.optim, torch.optim)[: 1 + hasattr(torch.optim, name)]:
        dense, table = torch.ones(6, 5), torch.ones(6, 5)
        dense.grad, table.grad = torch.ones(6, 5), rows_of(table)
        with pytest.raises(RuntimeError, match="(?i)sparse"):
            getattr(module, name)([dense, table], **options).step()
        assert module is torch.optim or dense.sum() == table.sum() == 30


def test_decay_is_refused_also_after_steps_without_it():
    optimizer = train(phi.optim.Adagrad(new_params("cpu", shapes=[(6, 5)])), range(3))
    optimizer.param_groups[0]["weight_decay"], before = 0.1, everything_of(optimizer)
    with pytest.raises(RuntimeError, match="weight_decay"):
        optimizer.step()
    assert_same(optimizer, before)


@pytest.mark.parametrize("earlier", ["", "s", "ss", "s-", "s--", "-"])
@pytest.mark.parametrize("count", [1, 2])
def test_sparse_adam_refuses_a_dense_grad(earlier, count):
    optimizer = phi.optim.SparseAdam(params := new_params("cpu", shapes=[(6, 5)] * count))
    for turn in earlier:
        for param in params:
            param.grad = rows_of(param) if turn == "s" else None
        optimizer.step()
    params[-1].grad, before = torch.ones(6, 5), everything_of(optimizer)
    with pytest.raises(RuntimeError, match="dense"):
        optimizer.step()
    assert_same(optimizer, before)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0},
        {"eps": 0},
        {"betas": (1, 0.9)},
        {"params": [torch.ones(2).to_sparse()]},
        {"params": [torch.tensor(1j)]},
    ],
    ids=["lr", "eps", "betas", "sparse", "complex"],
)
def test_sparse_adam_refuses_what_torchs_does(options):
    for module in (phi.optim, torch.optim):
        with pytest.raises(ValueError):  # noqa: PT011
            module.SparseAdam(**{"params": [torch.ones(2)], **options})


@pytest.mark.parametrize("row", [6, -1])
def test_an_index_out_of_range_is_refused_before_any_write(row):
    optimizer = train(phi.optim.SparseAdam(params := new_params("cpu", shapes=[(6, 5)] * 2)), range(2))
    params[1].grad, before = rows_of(params[1], (0, row)), everything_of(optimizer)
    with pytest.raises(phi.InvalidArgumentError, match="outside its 6 rows"):
        optimizer.step()
    assert_same(optimizer, before)
    for lazy in (False, True):
        arguments = adam_arguments((6, 5), "cpu", lazy_mode=lazy) | {"grad": params[1].grad}
        before = cloned(arguments)
        with pytest.raises(phi.InvalidArgumentError, match="outside its 6 rows"):
            phi.run("adam_", **arguments)
        assert all(same_bits(arguments[name], before[name]) for name in STATE if name in before)


@pytest.mark.parametrize(
    ("name", "options"), [("SparseAdam", {}), ("Adagrad", {}), ("SGD", {"momentum": 0.9})], ids=str
)
@pytest.mark.parametrize(
    "modules", [(phi.optim, torch.optim), (torch.optim, phi.optim)], ids=["to_torch", "from_torch"]
)
def test_checkpoints_both_ways(modules, name, options):
    """torch's SGD keeps a sparse momentum buffer."""
    first = train(getattr(modules[0], name)(params := new_params("cpu", shapes=[(6, 5)]), lr=0.1, **options), range(2))
    second = getattr(modules[1], name)(twins := twins_of(params))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for optimizer in (first, second):
        train(optimizer, range(2, 4))
    torch.testing.assert_close(params, twins)


def test_sparse_adam_resumes_exactly():
    unbroken = train(phi.optim.SparseAdam(params := new_params("cpu", shapes=[(6, 5)]), lr=0.1), range(2))
    resumed, checkpoint = phi.optim.SparseAdam(twins_of(params)), copy.deepcopy(unbroken.state_dict())
    assert checkpoint["param_groups"] == torch.optim.SparseAdam(params, lr=0.1).state_dict()["param_groups"]
    assert repr(checkpoint["state"][0]["step"]) == "2"
    resumed.load_state_dict(checkpoint)
    pickled = pickle.loads(pickle.dumps(unbroken))
    train(unbroken, range(2, 4))
    for other in (resumed, pickled):
        assert_same(train(other, range(2, 4)), unbroken)


@pytest.mark.parametrize("name", [pytest.param("Adam", marks=slow), "AdamW"])
def test_lazy_mode_is_a_dense_step_on_the_rows_present(name):
    lazy, eager = new_params("cpu", shapes=[(6, 5)] * 2)
    twins, options = twins_of([lazy, eager]), {"lr": 0.1, "weight_decay": 0.5}
    ours = getattr(phi.optim, name)(
        [{"params": [lazy]}, {"params": [eager], "lazy_mode": False}], lazy_mode=True, **options
    )
    theirs = getattr(torch.optim, name)(twins, **options)
    for step, ids in enumerate([(4, 1, 4), (1, 2), (), (0, 4)]):
        absent = [row for row in range(6) if row not in ids]
        for param, twin in zip((lazy, eager), twins, strict=True):
            param.grad = rows_of(param, ids)
            twin.grad = param.grad.to_dense()
        before, kept = everything_of(theirs), lazy[absent].clone()
        ours.step()
        theirs.step()
        for key, value in {"param": twins[0].detach(), **theirs.state[twins[0]]}.items():
            if key != "step":
                value[absent] = before[0, key][absent] if (0, key) in before else 0
        torch.testing.assert_close(everything_of(ours), everything_of(theirs), check_dtype=False)
        assert same_bits(lazy[absent], kept)
        if step == 1:
            ours.load_state_dict(copy.deepcopy(ours.state_dict()))


def step_both_ways(op, arguments, ids=(4, 1, 4, 0, 4)):
    """Out of place and then in place. Returns the copies of the latter."""
    # Whole numbers have an exact sum in any dtype.
    grad = rows_of(arguments["grad"], ids, torch.randint(-3, 4, (len(ids), *arguments["grad"].shape[1:])))
    before, expected = cloned(arguments), expected_step(arguments | {"grad": grad.to_dense()}, op)
    absent = [row for row in range(len(grad)) if row not in ids and arguments["lazy_mode"]]
    tables = [name for name in expected if not name.endswith("_pow")]
    for name in tables:
        expected[name][absent] = widened(before[name][absent])
    result = phi.run(op, **arguments | {"grad": grad})
    assert_state(result, expected)
    assert all(same_bits(arguments[name], before[name]) for name in expected)
    _, made = traced(f"{op}_", **arguments | {"grad": grad})
    assert all(same_bits(arguments[name], getattr(result, f"{name}_out")) for name in expected)
    assert all(same_bits(arguments[name][absent], before[name][absent]) for name in tables)
    assert copies(phi.explain(f"{op}_", **arguments | {"grad": grad})) == made
    return made


@pytest.mark.parametrize("op", [pytest.param("adam", marks=slow), "adamw"])
def test_the_ops_between_dense_calls(device, op):
    arguments = adam_arguments((6, 5), device)
    for lazy in (False, True):
        arguments["lazy_mode"] = lazy
        phi.run(f"{op}_", **arguments)
        made = step_both_ways(op, arguments)
        assert [argument for argument, _ in made] == ([] if lazy else ["grad"])
    expected = expected_step(arguments, op)
    phi.run(f"{op}_", **arguments)
    assert_state(arguments, expected)


@slow
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"amsgrad": True},
        {"skip_update": True},
        {"skip_update": False, "use_global_beta_pow": True},
        *(PRECISIONS[name] for name in ("float64", "float16", "bfloat16_master", "bfloat16_master_float32_grad")),
    ],
    ids=str,
)
def test_the_ops_options(place, options, lazy):
    arguments = adam_arguments((6, 5), place, lazy_mode=lazy, coeff=0.3, **options)
    if "skip_update" in options:
        arguments["skip_update"] = torch.tensor(options["skip_update"], device=place)
    step_both_ways("adamw", arguments)


@slow
def test_the_compatible_mode_has_the_bits_of_a_dense_step(place):
    dense = adam_arguments((6, 5), place, lazy_mode=True)
    lazy, before = cloned(dense) | {"grad": rows_of(dense["param"], (4, 1))}, dense["param"].clone()
    with phi.flags(use_accuracy_compatible_kernel=True):
        phi.run("adamw_", **lazy)
        phi.run("adamw_", **dense | {"grad": lazy["grad"].to_dense()})
    before[[4, 1]] = dense["param"][[4, 1]]
    assert same_bits(lazy["param"], before)


def test_a_lazy_call_on_transposed_state():
    arguments = adam_arguments((6, 5), "cpu", lazy_mode=True)
    step_both_ways("adamw", arguments | {name: arguments[name].T.contiguous().T for name in ("param", "moment1")})


def test_other_rows_need_no_other_plan():
    arguments = adam_arguments((6, 5), "cpu", lazy_mode=True)
    step_both_ways("adamw", arguments)
    plans = set(cache.shelves.plans)
    for ids in ((1,), (2, 2, 3), ()):
        assert step_both_ways("adamw", arguments, ids) == []
    assert plans
    assert set(cache.shelves.plans) == plans


def test_a_users_kernel_gets_a_dense_copy_and_never_a_lazy_call():
    arguments, seen = adam_arguments((6, 5), "cpu", lazy_mode=True), []
    grad = rows_of(arguments["param"])

    def own(grad, **_):
        seen.append(torch.from_dlpack(grad).clone())

    kernel = phi.register_kernel("adam", backend="CPU", dtypes="float32")(own)
    try:
        step_both_ways("adam", arguments)
        phi.run("adam_", **arguments | {"grad": grad, "lazy_mode": False})
    finally:
        phi.unregister(kernel)
    torch.testing.assert_close(seen, [grad.to_dense()])


@pytest.mark.usefixtures("restored_registry")
def test_a_users_rule(place):
    @phi.optimizer(sparse=True)
    def Drifting(param, grad, velocity, step, *, lr=0.5):
        return {"param": param - lr * (velocity + grad) - step, "velocity": velocity + grad}

    for lazy, wanted in ((True, [0, -2, -3]), (False, [-3, -5, -4])):
        param = torch.zeros(3, 2, device=place)
        optimizer = Drifting([param], lazy_mode=lazy)
        for ids in ((1, 1), (2, 2)):
            param.grad = rows_of(param, ids, torch.ones(2, 2))
            optimizer.step()
        assert param.T.tolist() == [wanted] * 2


@pytest.mark.cuda
@pytest.mark.no_sanitizer("the sanitizer waits for the GPU")
def test_sparse_adam_never_waits_for_the_gpu():
    (param,) = new_params("cuda", shapes=[(50, 130)])
    (twin,), grads = twins_of([param]), [random_rows(param, count=20) for _ in range(4)]
    ours, theirs = phi.optim.SparseAdam([param], lr=0.1, eps=0.01), torch.optim.SparseAdam([twin], lr=0.1, eps=0.01)
    for step, param.grad in enumerate(grads):
        if step == 2:
            torch.cuda._sleep(2_000_000_000)
        ours.step()
    assert not torch.cuda.current_stream().query()
    for twin.grad in grads:
        theirs.step()
    torch.testing.assert_close(param, twin)


@pytest.mark.cuda
@pytest.mark.parametrize("count", [513, 2**14, 2**14 + 1])
def test_as_many_ids_as_are_ranked_and_more(count):
    follow("Adagrad", new_params("cuda", torch.double, [(3000, 5)]), lambda param, _: random_rows(param, count=count))


def test_a_replay_keeps_no_sparse_grad():
    optimizer = train(phi.optim.SparseAdam(params := new_params("cpu", shapes=[(6, 3)])), [0])
    with mock.patch.object(batches, "stage", side_effect=AssertionError):
        train(optimizer, [1, 2])
    grad = weakref.ref(params[0].grad)
    optimizer.zero_grad()
    assert grad() is None
