"""The table of ops and kernels, and the decorators that fill it."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch

from phi.core.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError, naming, unknown
from phi.core.layout import Layout
from phi.core.place import Backend
from phi.core.support.locks import fork_safe_lock
from phi.registry.define.definition import Definition, definitions_of
from phi.registry.define.kernel import Condition, DataTypes, Kernel, Overrides, as_dtypes
from phi.registry.define.op import Names, NumberCheck, Op
from phi.registry.define.source import caller, name_of, redefined_elsewhere, same_definition

BUILT_IN = "phi::"  # in front of a name, it means the built-in op even where another has taken that name

_lock = fork_safe_lock()
_ops: dict[str, Op] = {}
_kernels: dict[Op, tuple[Kernel, ...]] = {}
_deferred: list[Callable[[], None]] = []
_listeners: list[Callable[[str], None]] = []
_definitions: dict[str, Definition] = {}  # of the table as it stands; replaced by an empty one at each change
_built_in: dict[str, Definition] = {}


def register_op(
    name: str,
    *,
    outputs: Names = ("out",),
    inplace: Mapping[str, str] | None = None,
    key: Names | None = None,
    meta_only: Names = (),
    sparse: Names = (),
    grad: str | Literal[False] | None = None,
    grad_names: Mapping[str, str | None] | None = None,
    grad_when: Condition | None = None,
    ignores: Mapping[str, Names] | None = None,
    pointwise: bool = False,
    check_number: NumberCheck | None = None,
    yields: bool = False,
    replace: bool = False,
) -> Callable[[Callable[..., Any]], Op]:
    """Declare an op. The function's signature is the op's schema, and its body infers the outputs.

    The decorator returns the op. Called on tensors it runs, and called on `TensorMeta`s it infers shapes.

    - `outputs`: the names of the outputs.
    - `inplace`: for each output, the input that the call "name_" writes it into, as in `{"out": "x"}`.
    - `key`: the inputs that choose the kernel, by default the first. Their dtypes promote as in torch. The backend is
      the GPU if any of them is there.
    - `meta_only`: inputs that are read only for their dims and dtype. They are never copied.
    - `sparse`: inputs that may be sparse COO tensors. A kernel gets a dense copy.
    - `grad`: the name of the gradient op. With None, an input that requires grad is refused. With False, it is
      accepted and autograd records nothing.
    - `grad_names`: what the gradient op's arguments stand for, where their names do not say.
    - `grad_when`: a function of all of a call's metas and attributes, by name. It returns True, or a sentence that says
      why the call has no gradient.
    - `ignores`: for each output, the inputs whose data it does not need. Autograd does not save an input that all
      wanted gradients ignore, and may pass any values in its place.
    - `pointwise`: each element depends only on the inputs' elements at its index. An input that is written in place may
      then be given twice.
    - `check_number`: `check_number(name, number, dtype)` runs for each Python number of each call, and may raise.
    - `yields`: a later op may take the name without `replace`. This op is then removed, with its kernels.
    - `replace`: take over a name that is in use. Kernels that no longer fit the signature are dropped with a warning.
    """
    if not isinstance(name, str):
        raise InvalidArgumentError('register_op takes the name first: write @phi.register_op("name")')

    def decorate(function: Callable[..., Any]) -> Op:
        scope = dict(sys._getframe(1).f_locals)  # postponed annotations may name what is local to the caller
        with naming(f"op {name}"):
            op = Op(
                name,
                function,
                scope,
                outputs=outputs,
                inplace=inplace or {},
                key=key,
                meta_only=meta_only,
                sparse=sparse,
                grad=grad,
                grad_names=grad_names or {},
                grad_when=grad_when,
                ignores=ignores or {},
                pointwise=pointwise,
                check_number=check_number,
                yields=yields,
            )
        with _lock:
            old = _ops.get(name)
            if old is not None and old.yields and not same_definition(old.function, function):
                for each in [old, *(other for other in _ops.values() if other.gradient_of is old)]:
                    unregister(each)
                for other in _ops.values():
                    if other.grad == name and other.yields:  # the newcomer may mean something else
                        other.grad_taken_by = op.source
                old = None
            if old is not None and not (replace or same_definition(old.function, function)):
                raise AlreadyExistsError(
                    f"op {name} at {op.source} is already registered at {old.source}; pass replace=True to replace it"
                )
            # Before anything changes, since a warning may be set to raise.
            kept = tuple(kernel for kernel in _kernels[old] if _still_fits(kernel, op)) if old else ()
            for kernel in kept:
                kernel.schema = op
            if old is not None:
                del _kernels[old]
            _ops[name], _kernels[op] = op, kept
            _changed(name)
        return op

    return decorate


def register_kernel(
    op: str,
    *,
    backend: Backend | str | torch.device,
    dtypes: DataTypes,
    layout: Layout | str | torch.memory_format | torch.layout = Layout.ALL_LAYOUT,
    inputs: Overrides = None,
    outputs: Overrides = None,
    when: Condition | None = None,
    priority: float = 0,
    replace: bool = False,
) -> Callable[[Callable[..., Any]], Kernel]:
    """Register a function that computes an op. It takes the op's inputs, attributes and outputs by name.

    The decorator returns a `Kernel`. Stack decorators to register one function under several keys.

    - `backend`: "CPU", "GPU" or "ALL_BACKEND".
    - `dtypes`: the dtypes of the calls that it serves.
    - `layout`: with "ALL_LAYOUT" it gets row-major tensors, and with "STRIDED" any view as it is. "NCHW" and "NHWC"
      serve calls in that order.
    - `inputs`, `outputs`: a dict from names to `Arg` overrides, or a function of the `KernelKey` that returns one.
    - `when`: a function of any of the inputs' metas and the attributes, by name. It returns True, or a sentence that
      says why the kernel declines the call.
    - `priority`: the highest wins. Built-in kernels are below 0.
    - `replace`: take over a key and priority that another kernel has.
    """

    def decorate(target: Callable[..., Any]) -> Kernel:
        below = target if isinstance(target, Kernel) else None
        function = below.function if below else target
        with _lock, naming(f"kernel {name_of(function)} of {op}"):
            schema = find_op(op)
            key = Backend(backend), Layout(layout), as_dtypes(dtypes)  # type: ignore[arg-type]
            kernel = Kernel(function, *key, priority, inputs, outputs, when, schema, below)
            kernel.check_against(schema)
            _insert(kernel, replace)
        return kernel

    return decorate


def unregister(entry: Kernel | Op) -> None:
    """Remove a kernel, with the registrations stacked under it; or an op, with all of its kernels."""
    if not isinstance(entry, Kernel | Op):
        raise InvalidArgumentError(f"unregister takes a kernel or an op, not {entry!r:.100}; see phi.list_kernels()")
    with _lock:
        if isinstance(entry, Op):
            removed = _kernels.pop(entry, None) is not None
            if removed:
                del _ops[entry.name]
        else:
            removed = _remove_stack(entry)
        if not removed:
            raise NotFoundError(f"{entry!r} is not registered")
        _changed(entry.name if isinstance(entry, Op) else entry.op)


@contextmanager
def all_or_nothing() -> Iterator[None]:
    """If the block raises, the table is as it was. No other thread sees it in between."""
    with _lock:
        ops, kernels = dict(_ops), dict(_kernels)
        states = [(entry, dict(vars(entry))) for op in ops.values() for entry in (op, *kernels[op])]
        try:
            yield
        except BaseException:
            _ops.clear()
            _ops.update(ops)
            _kernels.clear()
            _kernels.update(kernels)
            for entry, state in states:
                vars(entry).update(state)
            _changed(*_ops)
            raise


def defined_apart(name: str, register: Callable[[], object]) -> Definition:
    """For an op that no call can name: what `register` adds goes into a table of its own."""
    global _ops, _kernels, _listeners, _definitions
    with _lock:
        outer = _ops, _kernels, _listeners, _definitions
        try:
            _ops, _kernels, _listeners = {}, {}, []
            register()
            return definitions_of(_kernels)[name]
        finally:
            _ops, _kernels, _listeners, _definitions = outer


def on_table_change(listener: Callable[[str], None]) -> None:
    """It is given the name of each op that has come, gone, or had its kernels changed."""
    _listeners.append(listener)


def before_first_lookup(work: Callable[[], None]) -> None:
    """Put registrations off until a call or a listing needs the whole table."""
    _deferred.append(work)


def run_deferred() -> None:
    with _lock:
        while _deferred:
            _deferred.pop(0)()


def registered() -> dict[Op, tuple[Kernel, ...]]:
    """What the table holds now, deferred registrations aside."""
    with _lock:
        return {op: _kernels[op] for op in _ops.values()}


def kernels_since(before: Mapping[Op, tuple[Kernel, ...]]) -> list[Kernel]:
    """Those that were not yet `registered()` then."""
    known = {kernel for kernels in before.values() for kernel in kernels}
    return [kernel for kernels in registered().values() for kernel in kernels if kernel not in known]


def list_kernels(op: str | None = None) -> list[Kernel]:
    """The kernels of one op, or of all, in the order they were registered."""
    with _lock:
        run_deferred()
        ops = _ops.values() if op is None else [find_definition(op).op]
        return [kernel for each in ops for kernel in _kernels[each]]


def find_op(name: object) -> Op:
    with _lock:
        if isinstance(name, str) and name not in _ops:
            run_deferred()
        if not isinstance(name, str) or name not in _ops:
            raise NotFoundError(unknown("op", name, _ops))
        return _ops[name]


def find_definition(name: object) -> Definition:
    """Of the op that `name` spells. An underscore at its end means in place."""
    global _definitions
    if isinstance(name, str) and name.startswith(BUILT_IN) and name.removeprefix(BUILT_IN) in _built_in:
        return built_in(name.removeprefix(BUILT_IN))
    with _lock:
        run_deferred()
        known = _definitions = _definitions or definitions_of(_kernels)
    if isinstance(name, str) and name in known:
        return known[name]
    if isinstance(name, str) and name.removesuffix("_") in known:
        raise NotFoundError(f"op {name[:-1]} has no in-place form {name}; it is registered without inplace=")
    raise NotFoundError(unknown("op", name, known))


def keep_as_built_in() -> None:
    _built_in.update(definitions_of(_kernels))
    for op in _kernels:
        op.called_as = BUILT_IN + op.name


def built_in(name: str) -> Definition:
    """phi's own op, with the kernels that it has now. If its name or its gradient's is taken, those that it had."""
    return as_it_stands(_built_in[name])


def as_it_stands(own: Definition) -> Definition:
    """The same op with the kernels that it has now, if it still has its name."""
    return find_definition(own.name) if _ops.get(own.op.name) is own.op and not own.op.grad_taken_by else own


def _changed(*names: str) -> None:
    global _definitions
    _definitions = {}
    for name in names:
        for listener in _listeners:
            listener(name)


def _insert(new: Kernel, replace: bool) -> None:
    kernels = [old for old in _kernels[new.schema] if not redefined_elsewhere(old.function, new.function)]
    rivals = [
        old
        for old in kernels
        if (old.backend, old.layout, old.priority) == (new.backend, new.layout, new.priority)
        and set(old.dtypes) & set(new.dtypes)
    ]
    for old in rivals:
        if not (replace or same_definition(old.function, new.function)):
            shared = "/".join(dtype for dtype in new.dtypes if dtype in old.dtypes)
            raise AlreadyExistsError(
                f"{new.name} at {new.source} has the key ({new.op}, {new.backend}, {new.layout}, {shared}) and "
                f"priority {new.priority} of {old.name} at {old.source}; change its priority, or pass replace=True"
            )
    for old in rivals:
        if left := tuple(dtype for dtype in old.dtypes if dtype not in new.dtypes):
            old.dtypes = left
        else:
            kernels.remove(old)  # and it stays whole, for calls under way
    _kernels[new.schema] = (*kernels, new)
    _changed(new.op)


def _remove_stack(top: Kernel) -> bool:
    removed = False
    kernel: Kernel | None = top
    while kernel is not None:
        if kernel in _kernels.get(kernel.schema, ()):
            _kernels[kernel.schema] = tuple(other for other in _kernels[kernel.schema] if other is not kernel)
            removed = True
        kernel = kernel.stacked_on
    return removed


def _still_fits(kernel: Kernel, op: Op) -> bool:
    try:
        kernel.check_against(op)
    except InvalidArgumentError as error:
        warnings.warn(
            f"op {op.name} was redefined, and drops the kernel {kernel.name}: {error}", stacklevel=caller()[1]
        )
        return False
    return True
