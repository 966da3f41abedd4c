import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import phi
from phi import DenseTensor


class Exporter:
    """Speaks DLPack and nothing else."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_describes_a_view():
    base = torch.zeros(4, 6)
    view = base[1:, ::2]
    tensor = DenseTensor(view)
    assert tensor.data is view
    assert tensor.meta == phi.TensorMeta((3, 3), "float32", "cpu", (6, 2), 6)
    assert (tensor.layout, tensor.numel, tensor.nbytes, tensor.is_contiguous) == ("STRIDED", 9, 36, False)
    base += 1
    assert tensor.version == 1


@pytest.mark.parametrize("source", [np.asarray, torch.from_numpy, Exporter, DenseTensor])
@pytest.mark.parametrize("sink", [DenseTensor.numpy, np.asarray, np.from_dlpack, torch.from_dlpack])
def test_goes_in_and_out_without_a_copy(source, sink):
    array = np.zeros((3, 4)).T[1:]
    result = sink(DenseTensor(source(array)))
    array[1, 2] = 5
    assert result[1, 2] == 5
    assert tuple(result.shape) == (3, 3)


def test_shares_buffer_with():
    base, array = torch.zeros(8), np.zeros(8)
    assert DenseTensor(base[:2]).shares_buffer_with(DenseTensor(base[6:]))
    assert DenseTensor(array).shares_buffer_with(array[3:])
    assert not DenseTensor(base).shares_buffer_with(base.clone())
    assert not DenseTensor(torch.zeros(0)).shares_buffer_with(torch.zeros(0))


def test_knows_the_gpu(gpu):
    data = torch.zeros(3, device=gpu, requires_grad=True)
    tensor = DenseTensor(data)
    assert (tensor.place, DenseTensor(np.zeros(3)).place) == ("gpu:0", "cpu")
    assert (
        torch.from_dlpack(tensor).data_ptr() == DenseTensor(Exporter(data.detach())).data.data_ptr() == data.data_ptr()
    )
    with pytest.raises(phi.InvalidArgumentError, match="NumPy cannot view memory on gpu:0"):
        tensor.numpy()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([1.0], "not list"),
        (np.zeros(3)[::-1], "negative strides"),
        (Exporter(np.zeros(3)[::-1]), "negative strides"),
        (np.broadcast_to(0.0, 3), "read-only"),
        (Exporter(np.broadcast_to(0.0, 3)), "read-?only"),  # NumPy 2.0 itself refuses to export it
        (np.zeros(3, ">f4"), "byte order"),
        (np.array(["a"]), "unknown dtype"),
        (np.ma.masked_array([1.0]), "mask"),
        (np.zeros((1,) * 17), "at most 16"),
    ],
)
def test_never_copies_to_wrap(source, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        DenseTensor(source)


def test_refuses_tensors_without_memory():
    with FakeTensorMode():
        fake = torch.zeros(3)
    with pytest.raises(phi.InvalidArgumentError, match="FakeTensor has no memory"):
        DenseTensor(fake)
    with pytest.raises(phi.InvalidArgumentError, match="no storage"):
        torch.vmap(DenseTensor)(torch.zeros(2, 2))


@pytest.mark.parametrize("export", [DenseTensor.numpy, np.from_dlpack])
def test_does_not_export_a_lazy_sign(export):
    with pytest.raises(phi.InvalidArgumentError, match="lazily negated"):
        export(DenseTensor(torch.tensor([1j]).conj().imag))
