"""Run a function, and autograd through it, with its inputs and upstream gradients in guarded memory."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from phi.core.place import HOST, Place
from phi.core.torch_internals import version_of
from phi.testing.calls.caller import Caller, named_outputs
from phi.testing.calls.new_code import with_new_code
from phi.testing.calls.samples import Arguments, map_items, meta_of, tensors_by_name
from phi.testing.checker.arena import Arena
from phi.testing.checker.gradients.names import COMPILE, GRAD, parts_of
from phi.testing.checker.guarded import Fault, Kind, Outputs, fault_of, raised_version
from phi.testing.checker.references import first_line
from phi.testing.checker.subjects.subject import Ran
from phi.testing.checker.values.tolerances import tolerance_of


class _Guard:
    """Copies of some tensors, none of which may be written."""

    def __init__(self, given: Mapping[str, torch.Tensor], place: Place, on_host: Collection[str], salt: int) -> None:
        self._names = dict(enumerate(given))
        metas = {at: meta_of(given[name], HOST if name in on_host else place) for at, name in self._names.items()}
        self._arenas: list[Arena] = []
        self.tensors: Outputs = {}
        for each in {meta.place for meta in metas.values()}:
            contents = {at: (meta, given[self._names[at]]) for at, meta in metas.items() if meta.place == each}
            self._arenas.append(Arena(contents, salt))
            self.tensors |= {self._names[at]: self._arenas[-1].tensor(at) for at in contents}
        self._versions = {name: version_of(tensor) for name, tensor in self.tensors.items()}

    def faults(self) -> list[Fault]:
        strays = filter(None, (arena.inspect(())[1] for arena in self._arenas))
        touched = (name for name, version in self._versions.items() if version_of(self.tensors[name]) != version)
        return [*(fault_of(stray, self._names) for stray in strays), *map(raised_version, touched)][:1]


def run_function(caller: Caller, place: Place, on_host: Collection[str], arguments: Arguments, salt: int) -> Ran:
    """If inputs require grad but there is no upstream gradient, it gives just the outputs that have a history."""
    forward, upstream, wanted = parts_of(arguments)
    guard = _Guard(tensors_by_name(forward), place, on_host, salt)
    leaves = {name: guard.tensors[name].requires_grad_() for name in wanted}
    call, args, kwargs = caller.bound(map_items(lambda name, _: guard.tensors[name], forward))
    is_compiled = bool(arguments.get(COMPILE))
    with torch.set_grad_enabled(bool(wanted)):
        results = named_outputs((_compiled(call) if is_compiled else call)(*args, **kwargs))
    outputs = _on_the_host({name: x for name, x in results.items() if upstream or not wanted or x.requires_grad})
    if not upstream:
        return Ran(outputs, guard.faults())

    def backward(keeps_graph: bool) -> tuple[Outputs, list[Fault]]:
        flowing = [name for name in upstream if results[name].requires_grad]
        on_the_host = [name + GRAD for name in flowing if results[name].device.type == "cpu"]
        incoming = _Guard({name + GRAD: upstream[name] for name in flowing}, place, on_the_host, salt)
        found = _gradients(
            [results[x] for x in flowing], leaves, [incoming.tensors[x + GRAD] for x in flowing], keeps_graph
        )
        return found, incoming.faults()

    # A compiled backward pass may reuse the memory of what was saved, so torch refuses a second one.
    gradients, faults = backward(keeps_graph=not is_compiled)
    faults = guard.faults() + faults
    try:
        again = gradients if is_compiled else backward(keeps_graph=False)[0]
        changed = (f"{name} differs" for name, first in gradients.items() if _differs(first, again[name]))
        problem = next(changed, None)
    except Exception as error:
        problem = f"it raised {first_line(error)}"
    if problem:
        faults.append(Fault(Kind.SECOND_PASS, f"after a pass with retain_graph=True, {problem}"))
    return Ran(gradients | outputs, faults)


def _gradients(
    results: Sequence[torch.Tensor], leaves: Outputs, upstream: Sequence[torch.Tensor], keeps_graph: bool
) -> Outputs:
    found = torch.autograd.grad(results, list(leaves.values()), upstream, keeps_graph, materialize_grads=True)
    return _on_the_host({name + GRAD: each for name, each in zip(leaves, found, strict=True)})


def _on_the_host(tensors: Outputs) -> Outputs:
    return {name: each.detach().to_dense().to("cpu", copy=True) for name, each in tensors.items()}


def _differs(first: torch.Tensor, second: torch.Tensor) -> bool:
    """By more than another order of the sums would explain."""
    largest = first.double().abs().nan_to_num(0, 0, 0).max().item() if first.numel() else 0
    return not torch.allclose(first.double(), second.double(), 0, tolerance_of(first.dtype) * largest, equal_nan=True)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return result, _metas(result)

    compiled = torch.compile(with_new_code(checked), backend="aot_eager", dynamic=False)

    def call(*args: Any, **kwargs: Any) -> Any:
        result, traced = compiled(*args, **kwargs)
        if traced != _metas(result):  # any op after it would be compiled for the wrong tensor
            raise RuntimeError(f"the graph was told that its results are {traced}, but they are {_metas(result)}")
        return result

    return call


def _metas(result: Any) -> list[tuple[tuple[int, ...], torch.dtype]]:
    several = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else (result,)
    return [(tuple(each.shape), each.dtype) for each in several if isinstance(each, torch.Tensor)]
