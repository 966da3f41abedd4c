"""An op is pickled as its name, with the modules that define it."""

import copy
import pickle

import pytest
import torch

import phi
from tests.support import fresh_python


def test_a_module_that_holds_ops_is_copied_and_pickled(ops):
    model = torch.nn.Linear(2, 2)
    model.ops = ops.gated, ops.project, phi.list_kernels("project")[0]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert all(theirs is ours for theirs, ours in zip(twin.ops, model.ops, strict=True))


def test_an_op_that_is_not_defined_here_is_named(ops):
    stored = pickle.dumps(ops.reverse)
    phi.unregister(ops.reverse)
    with pytest.raises(phi.NotFoundError, match="reverse was unpickled, but is not defined.*tests.interop.user_ops"):
        pickle.loads(stored)


FILES = {
    "declared.py": "import phi\n@phi.register_op('triple')\ndef triple(x: phi.TensorMeta):\n    return x\n",
    "implemented.py": """
import declared, phi
@phi.register_kernel("triple", backend="CPU", dtypes="float32")
def kernel(x, out):
    out.data.copy_(3 * x.data)
""",
    "main.py": """
import multiprocessing, torch, phi

@phi.elementwise(grad=True)
def square(x):
    return x * x

def work(op, needs_grad):
    x = torch.full((1,), 2.0, requires_grad=needs_grad)
    return op(x).item(), needs_grad and torch.autograd.grad(op(x), x)[0].item()

if __name__ == "__main__":
    import declared, implemented
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.starmap(work, [(square, True), (declared.triple, False)]))
""",
}


@pytest.mark.slow
def test_ops_reach_a_spawned_worker(tmp_path):
    for name, source in FILES.items():
        (tmp_path / name).write_text(source)
    assert fresh_python(tmp_path / "main.py").stdout == "[(4.0, 4.0), (6.0, False)]\n"
