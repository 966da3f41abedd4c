"""A layer names the argument that does not fit."""

import pytest
import torch

import phi
from phi import nn

X, ROW, LABELS = torch.ones(3, 4), torch.ones(4), torch.zeros(3, dtype=torch.long)
HEADS, TABLE = torch.ones(2, 2, 3, 4), torch.ones(1, 3, 4)
CALLS = {
    r"normalized_shape is \(3,\).* \(3, 4\)": lambda: nn.rms_norm(X, (3,)),
    r"normalized_shape is \(\)": lambda: nn.layer_norm(X, ()),
    r"weight has dims \(1,\); expected \(4,\)": lambda: nn.rms_norm(X, 4, torch.ones(1)),
    r"bias has dims \(3, 4\)": lambda: nn.layer_norm(X, 4, ROW, X),
    "input is torch.int64": lambda: nn.layer_norm(X.long(), 4),
    "weight is on meta": lambda: nn.rms_norm(X, 4, ROW.to("meta")),
    r"residual has dims \(4,\)": lambda: nn.add_rms_norm(X, ROW, ROW),
    "p is 1.5": lambda: nn.dropout_add_layer_norm(X, X, ROW, ROW, 1.5),
    "dim is 2; expected one from -2 to 1": lambda: nn.softmax(X, 2),
    "input is <class 'list'>": lambda: nn.log_softmax([1.0], 0),
    r"gate \(3, 4\) and up \(4, 3\) do not broadcast": lambda: nn.swiglu(X, X.T),
    "approximate is 'fast'": lambda: nn.geglu(X, X, "fast"),
    r"q has dims \(3, 4\)": lambda: nn.rope(X, HEADS, TABLE, TABLE),
    r"cos has dims \(1, 2, 4\); for q expected \(2 or 1, 3, at most 4\)": lambda: nn.rope(
        HEADS, HEADS, *[TABLE[:, :2]] * 2
    ),
    "cos has 3 columns": lambda: nn.rope(HEADS, HEADS, *[TABLE[..., :3]] * 2),
    r"sin has dims \(1, 3, 2\)": lambda: nn.rope(HEADS, HEADS, TABLE, TABLE[..., :2]),
    r"target has dims \(3, 1\); expected \(3,\)": lambda: nn.cross_entropy(X, LABELS[:, None]),
    r"probabilities has dims \(3,\)": lambda: nn.cross_entropy(X, LABELS.float()),
    "target is torch.bool": lambda: nn.cross_entropy(X, LABELS.bool()),
    r"weight has dims \(3,\)": lambda: nn.cross_entropy(X, LABELS, torch.ones(3)),
    "reduction is 'avg'": lambda: nn.cross_entropy(X, LABELS, reduction="avg"),
    "label_smoothing is 2": lambda: nn.cross_entropy(X, LABELS, label_smoothing=2),
    "softcap is 0": lambda: nn.CrossEntropyLoss(softcap=0),
    "ignore_index is None": lambda: nn.cross_entropy(X, X, ignore_index=None),
    "z_loss is -1": lambda: nn.cross_entropy(X, LABELS, z_loss=-1),
    "ignore_index is 1": lambda: nn.cross_entropy(X, X, ignore_index=1),
}


@pytest.mark.parametrize("message", CALLS)
def test_refused(message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        CALLS[message]()
