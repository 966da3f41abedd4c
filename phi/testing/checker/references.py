"""What a kernel's outputs are compared with: a user's function, the op's reference kernel, or the kernel itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from phi.core.dtype import DataType, dtype_of
from phi.core.errors import InvalidArgumentError, PhiError, item_name
from phi.core.layout import Layout
from phi.core.place import HOST, Backend, Place
from phi.registry.define.kernel import Kernel, check_parameters, those_taken
from phi.registry.define.op import Op
from phi.registry.define.schema import REQUIRED
from phi.registry.define.source import name_of
from phi.registry.define.table import registered
from phi.testing.calls.caller import Caller
from phi.testing.calls.pinned import Pinned, pin
from phi.testing.calls.samples import Arguments, map_tensors, meta_of, tensors_by_name
from phi.testing.checker.guarded import Outputs, run_guarded

OTHER_NOISE = 0x5A


class NoAnswer(Exception):
    """A reference cannot take a call, and the message says why."""

    def __init__(self, reason: str | Exception) -> None:
        self.raised = isinstance(reason, Exception)
        super().__init__(f"it raised {first_line(reason)}" if isinstance(reason, Exception) else reason)


def first_line(error: Exception) -> str:
    kind = "" if isinstance(error, PhiError) else f"{type(error).__name__}: "
    return kind + str(error).partition("\n")[0][:300]


class Reference(Protocol):
    @property
    def name(self) -> str: ...

    def answers(self, arguments: Arguments, place: Place) -> Iterator[Outputs]:
        """Each is right, and the first is the most exact. `arguments` have host tensors, which stay as they are."""


class TorchReference(ABC):
    """A function of torch tensors. It is given float64 ones first, and then those of the call's own dtypes."""

    name: str

    @abstractmethod
    def results(self, arguments: Arguments) -> Outputs:
        """For these very tensors, and with whatever history they have."""

    def answers(self, arguments: Arguments, place: Place) -> Iterator[Outputs]:
        return in_both_precisions(self.results, arguments, place)


def in_both_precisions(
    compute: Callable[[Arguments], Outputs], arguments: Arguments, place: Place
) -> Iterator[Outputs]:
    errors = []
    for widen in (True, False):
        try:
            outputs = compute(plain_copies(arguments, place.device, widen))
        except NoAnswer:
            raise
        except Exception as error:
            errors.append(error)
        else:
            yield {name: tensor.detach().cpu() for name, tensor in outputs.items()}
    if len(errors) == 2:
        raise NoAnswer(errors[-1])


class CallableReference(TorchReference):
    """For a plain function."""

    def __init__(self, caller: Caller) -> None:
        self.name, self._caller = caller.name, caller

    def results(self, arguments: Arguments) -> Outputs:
        return self._caller(arguments)


class FunctionReference(TorchReference):
    """For an op. One that names none of its inputs, as torch's own functions do not, gets them by position."""

    def __init__(self, function: Callable[..., Any], op: Op) -> None:
        if not callable(function):
            raise InvalidArgumentError(f"the reference is {function!r:.100}, which is not callable")
        self.name, self._function, self._op = name_of(function), function, op
        self._defaults = dict.fromkeys(op.inputs) | {name: spec.default for name, spec in op.attributes.items()}
        described = function.forward if isinstance(function, torch.nn.Module) else function
        try:
            self._by_keyword = list(those_taken(described, self._defaults))
        except ValueError:  # a built-in has no signature
            self._by_keyword = []
        self._by_position = [] if op.inputs.keys() & self._by_keyword else list(op.inputs)
        if not self._by_position:
            check_parameters("the reference", described, op.argument_names)

    def bound_to(self, arguments: Arguments) -> Callable[[], Any]:
        """Its call on these very arguments."""
        for name in (arguments.keys() & self._defaults) - {*self._by_keyword, *self._by_position, *self._op.meta_only}:
            default, is_needed = self._defaults[name], name in self._op.inputs and not self._op.inputs[name].optional
            if not is_needed and default is not REQUIRED and (default is None or arguments[name] != default):
                raise NoAnswer(f"it does not take {name}")
        given = self._defaults | arguments
        args = [given[name] for name in self._by_position]
        while args and args[-1] is None:
            args.pop()
        return partial(self._function, *args, **{name: given[name] for name in self._by_keyword})

    def results(self, arguments: Arguments) -> Outputs:
        result, names = self.bound_to(arguments)(), self._op.outputs
        if not isinstance(result, Mapping):
            several = isinstance(result, tuple | list) and (len(names) > 1 or not self._op.takes_lists)
            results = result if several else (result,)
            if len(results) != len(names):
                raise InvalidArgumentError(f"{len(results)} results came back for the outputs {', '.join(names)}")
            result = dict(zip(names, results, strict=True))
        outputs: Outputs = {}
        for name, value in result.items():
            items = (
                {item_name(name, at): each for at, each in enumerate(value)}
                if isinstance(value, list)
                else {name: value}
            )
            outputs |= {label: _as_tensor(each) for label, each in items.items() if each is not None}
        return outputs


def _as_tensor(value: Any) -> torch.Tensor:
    exact = torch.float64 if isinstance(value, float) else None
    return torch.as_tensor(value, dtype=exact)


class KernelReference:
    """It is given row-major copies, in a wider dtype if it lacks the call's."""

    def __init__(self, kernel: Kernel, place: Place = HOST) -> None:
        self.name, self._kernel, self._place = kernel.name, kernel, place
        self._last: tuple[object, Pinned] | None = None

    def _pinned(self, given: Arguments) -> Pinned:
        """Finite differences make one call many times, with other values in its tensors."""
        metas = {name: (each.shape, each.dtype) for name, each in tensors_by_name(given).items()}
        key = metas, [(name, name in metas or id(value)) for name, value in given.items()]
        if self._last is None or self._last[0] != key:
            self._last = key, pin(self._kernel, False, given, partial(meta_of, place=self._place))
        return self._last[1]._replace(values=tuple(given.values()))

    def answers(self, arguments: Arguments, place: Place) -> Iterator[Outputs]:
        given = plain_copies(arguments, HOST.device)
        try:
            pinned = self._pinned(given)
            dtype, served = pinned.plan.key.dtype, self._kernel.dtypes
            wider = [each for each in (DataType.FLOAT64, DataType.FLOAT32) if each in served]
            if dtype not in served and dtype.is_floating and wider and wider[0].itemsize > dtype.itemsize:
                given = map_tensors(
                    lambda _, x: x.to(wider[0].torch_dtype) if x.dtype is dtype.torch_dtype else x, given
                )
                pinned = self._pinned(given)
            if pinned.objection:
                raise NoAnswer(pinned.objection)
            outputs, fault = run_guarded(pinned, pinned.tensors, OTHER_NOISE)
        except NoAnswer:
            raise
        except Exception as error:
            raise NoAnswer(error) from error
        if fault is not None:
            raise NoAnswer(f"it {fault.kind} itself")
        yield outputs


class FirstThatAnswers:
    """For an op whose kernels share out its dtypes or its sizes."""

    def __init__(self, references: Sequence[Reference]) -> None:
        self.name, self._references = references[0].name, references

    def answers(self, arguments: Arguments, place: Place) -> Iterator[Outputs]:
        reasons = []
        for reference in self._references:
            try:
                return iter([next(reference.answers(arguments, place))])
            except NoAnswer as reason:
                reasons.append(reason)
                if reason.raised:
                    break
        raise reasons[-1] if reasons[-1].raised else reasons[0]


def reference_kernel(kernel: Kernel) -> Kernel | None:
    """The op's CPU kernel with "reference" in its name, or else the other one with the lowest priority."""
    on_cpu = [each for each in registered().get(kernel.schema, ()) if each.backend is not Backend.GPU]
    named = [each for each in on_cpu if "reference" in each.name.lower()]
    best = min(
        named or [each for each in on_cpu if each.function is not kernel.function],
        key=lambda each: (set(kernel.dtypes).isdisjoint(each.dtypes), each.priority, each.layout is Layout.STRIDED),
        default=None,
    )
    return None if best is kernel else best


def plain_copies(arguments: Arguments, device: torch.device, widen: bool = False) -> Arguments:
    return map_tensors(lambda _, tensor: _plain(tensor, device, widen), arguments)


def _plain(tensor: torch.Tensor, device: torch.device, widen: bool) -> torch.Tensor:
    dtype = dtype_of(tensor.dtype)
    if widen and (dtype.is_floating or dtype.is_complex):
        tensor = tensor.to(torch.complex128 if dtype.is_complex else torch.float64)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)
