"""`phi.nn.cross_entropy` with each of torch's arguments, and with its own."""

import itertools
import math
import warnings

import pytest
import torch
from torch.nn import functional

import phi
from phi import nn
from tests.layer_support import assert_matches, both_ways, loss_with_extras

_GRID = list(itertools.product([(6, 9), (9,), (2, 9, 3, 2)], ["mean", "sum", "none"], *[[False, True]] * 3))


def _target(dims, soft, place):
    if soft:
        return torch.rand(dims, device=place)
    labels = torch.randint(9, dims[:1] + dims[2:] if len(dims) > 1 else (), device=place)
    return labels.masked_fill(labels == 4, -100) if labels.ndim else labels


@pytest.mark.parametrize(
    ("dims", "reduction", "soft", "weighted", "smoothed"),
    [
        pytest.param(*each, marks=[pytest.mark.slow] * (at not in (3, 55)))
        for at, each in enumerate(_GRID)
        if at % 5 in (0, 3)
    ],
    ids=str,
)
def test_torchs_arguments(dims, reduction, soft, weighted, smoothed, place):
    target, weight = _target(dims, soft, place), torch.rand(9, device=place) if weighted else None

    def loss(ops, x):
        given = target.to(x) if soft else target.to(x.device), weight if weight is None else weight.to(x)
        return ops.cross_entropy(x, *given, reduction=reduction, label_smoothing=0.2 * smoothed)

    with phi.flags(forbid_copies=True):
        assert_matches(lambda x: loss(nn, x), lambda x: loss(functional, x), [torch.randn(dims, device=place)])


@pytest.mark.parametrize(
    ("soft", "softcap", "z_loss"),
    [(False, 2, 0.1), *(pytest.param(*x, marks=pytest.mark.slow) for x in ((True, 2.5, 0.1), (False, None, 0.1)))],
)
def test_softcap_and_z_loss(soft, softcap, z_loss, place):
    target = _target((16, 9), soft, place)
    assert_matches(
        lambda x: nn.cross_entropy(x, target, reduction="none", softcap=softcap, z_loss=z_loss),
        lambda x: loss_with_extras(x, target.to(x) if soft else target.cpu(), softcap, z_loss),
        [3 * torch.randn(16, 9, device=place)],
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_all_labels_ignored(reduction, place):
    x, labels = torch.randn(3, 5, device=place), torch.full((3,), 2, device=place)
    loss, gradient = both_ways(lambda x: nn.cross_entropy(x, labels, ignore_index=2, reduction=reduction), [x])
    torch.testing.assert_close(
        loss, functional.cross_entropy(x, labels, ignore_index=2, reduction=reduction), equal_nan=True
    )
    assert not gradient.any()


def test_no_rows_and_labels_of_one_byte():
    assert nn.cross_entropy(torch.ones(0, 3), torch.ones(0).long()).isnan()
    x, labels = torch.randn(2, 200), torch.tensor([156, 199], dtype=torch.uint8)  # -100 wraps to the first
    torch.testing.assert_close(nn.cross_entropy(x, labels), functional.cross_entropy(x, labels.long()))


@pytest.mark.parametrize("label", [5, 7, -1, 2**32 + 1, -(2**32) + 1])
@pytest.mark.parametrize("cpu_isa", ["auto", "off"])
def test_a_label_out_of_range_raises_on_a_cpu(label, cpu_isa):
    with (
        phi.flags(cpu_isa=cpu_isa),
        pytest.raises(IndexError, match=rf"out of bounds.*row \[1\].*label is {label}") as caught,
    ):
        nn.cross_entropy(torch.zeros(3, 5), torch.tensor([0, label, 1]))
    assert isinstance(caught.value, phi.InvalidArgumentError)


def test_a_label_out_of_range_raises_under_torch_func():
    for transformed in (torch.func.grad(nn.cross_entropy), torch.vmap(nn.cross_entropy)):
        with pytest.raises(IndexError, match="a label is out of bounds"):
            transformed(torch.zeros(2, 3), torch.tensor([1, 7]))


def test_spellings_that_torch_takes():
    x, label, smoothing = torch.randn(4), torch.tensor([2]), torch.tensor(0.25)
    torch.testing.assert_close(nn.cross_entropy(x, label), functional.cross_entropy(x, label))
    torch.testing.assert_close(*(f.cross_entropy(x, label[0], label_smoothing=smoothing) for f in (nn, functional)))


@pytest.mark.parametrize("label", [5, 7, -1, 2**32 + 1])
def test_a_label_out_of_range_is_nan_on_a_gpu(label, gpu):
    labels = torch.tensor([0, label, 1], device=gpu)
    loss, gradient = both_ways(lambda x: nn.cross_entropy(x, labels, reduction="none"), [torch.zeros(3, 5, device=gpu)])
    assert loss.isnan().tolist() == gradient.isnan().any(1).tolist() == [False, True, False]
    assert nn.cross_entropy(torch.zeros(3, 5, device=gpu), labels).isnan()


@pytest.mark.slow
@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_labels_past_what_a_float32_counts(device_type):
    x = torch.zeros(1, 2**24 + 4, device=device_type)
    x[0, 2**24 :] = torch.tensor([1.0, 2, 3, 4])
    loss = nn.cross_entropy(x, torch.tensor([2**24 + 1], device=device_type))
    assert loss.item() == pytest.approx(math.log(2**24 + sum(math.exp(each) for each in (1, 2, 3, 4))) - 2)


@pytest.mark.parametrize("legacy", [{"size_average": False}, {"reduce": False}, {"reduce": True}])
def test_the_module_and_the_older_arguments(legacy):
    x, labels, weight = torch.randn(4, 5), torch.tensor([0, 1, 4, 2]), torch.rand(5)
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = (kind.CrossEntropyLoss(weight, ignore_index=1, **legacy) for kind in (nn, torch.nn))
    assert isinstance(ours, torch.nn.CrossEntropyLoss)
    torch.testing.assert_close(ours(x, labels), theirs(x, labels))
    torch.testing.assert_close(nn.cross_entropy(x, labels, weight, ignore_index=1, **legacy), theirs(x, labels))
