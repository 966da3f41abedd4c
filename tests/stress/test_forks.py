"""A forked child can use phi, whatever the parent's other threads were doing; and so can a copy of an optimizer."""

import copy
import pickle
import sys

import pytest

from tests.optim_support import assert_same, everything_of, train
from tests.stress.forking import STOPS
from tests.stress.workloads import new_optimizer
from tests.support import python


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_children_and_data_loader_workers():
    lines = python("-m", "tests.stress.forking").stdout.splitlines()
    assert lines == [f"{name} 0" for name in (*STOPS, "shared memory")]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_copy_replays_on_its_own_tensors(where, duplicate):
    original = train(new_optimizer(where, max_grad_norm=1.0), [0])
    before = everything_of(original)
    twin = train(duplicate(original), [1, 2])
    assert_same(original, before)
    assert_same(train(original, [1, 2]), twin)
