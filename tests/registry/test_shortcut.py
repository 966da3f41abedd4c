"""A repeated call runs printed code, which must do and refuse just what the executor does."""

import traceback

import pytest
import torch

import phi
from phi.registry.define.prepared import prepared
from phi.registry.plan.cache import cache
from tests.adam_support import adam_arguments, cloned


def calls(device):
    x, y = torch.randn(3, 4, device=device), torch.randn(4, device=device)
    return [
        ("add", {"y": y, "x": x}),
        ("subtract", {"x": 2.5, "y": x}),
        ("multiply_", {"x": x, "y": 3}),
        ("multiply_grad", {"x": x, "y": y, "dout": x + 1, "outputs": ["dy"]}),
        ("subtract_grad_", {"x": x, "y": y, "dout": x + 1}),
        ("sum", {"axis": 0, "x": x}),
        ("sum", {"x": x, "outputs": []}),
        ("adamw", adam_arguments((5,), device)),
        ("adamw_", adam_arguments((5,), device)),
    ]


def outcome(op, given):
    """The results, which of them are the arguments themselves, and the arguments with their versions."""
    arguments = cloned(given)
    result = phi.run(op, **arguments)
    results = list(result) if isinstance(result, tuple) else [result]
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    return (
        type(result),
        [None if each is None else (each.tolist(), each.stride()) for each in results],
        [[name for name, value in tensors.items() if value is each] for each in results],
        {name: (value.tolist(), value._version) for name, value in tensors.items()},
    )


def test_it_agrees_with_the_executor(device, monkeypatch):
    made = calls(device)
    by_shortcut = [outcome(*call) for call in made * 2]
    monkeypatch.setattr("phi.registry.run.tensor_matcher", lambda tensors: None)
    cache.invalidate()
    assert [outcome(*call) for call in made * 2] == by_shortcut
    cache.invalidate()


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda buffer: buffer[2:6], "overlaps y"),
        (lambda _: freed(), "y has no memory"),
        (lambda _: torch.ones(4).to_sparse(), "y: a sparse"),
        (lambda _: torch.nested.nested_tensor([torch.ones(4)]), "y: a nested"),
        (lambda _: torch.ones(4, device="meta"), "y: a meta"),
        (lambda _: torch.ones(4, requires_grad=True), "y requires grad"),
    ],
)
def test_a_bad_call_after_a_good_one_is_refused(make, message):
    buffer = torch.zeros(8)
    phi.run("add_", buffer[:4], torch.ones(4))
    with pytest.raises(phi.InvalidArgumentError, match=message):
        phi.run("add_", buffer[:4], make(buffer))
    assert buffer.tolist() == [1] * 4 + [0] * 4


def test_each_number_is_checked():
    x = torch.ones(2, dtype=torch.int64)
    assert phi.run("scale", x, scale=2.0).tolist() == [2, 2]
    with pytest.raises(phi.InvalidArgumentError, match="expected a whole number"):
        phi.run("scale", x, scale=2.5)


def test_a_traceback_shows_its_lines_and_none_of_the_users_names(define_op):
    @define_op(outputs="a_result")
    def op(an_input: phi.TensorMeta):
        return an_input

    phi.register_kernel(op.name, backend="CPU", dtypes="float32")(prepared(lambda _: lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError) as raised:
        phi.run(op.name, an_input=torch.ones(1))
    lines = [frame.line for frame in traceback.extract_tb(raised.tb) if frame.name == "shortcut"]
    assert lines == ["launch((t0, t1, ), addresses, numbers)"]
