"""Process-wide switches, from the environment, `set_flags` and `with flags(...)`."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from phi.core.errors import InvalidArgumentError, nearest, unknown
from phi.core.support.locks import fork_safe_lock

_PREFIX = "FLAGS_"


def _plain_word(value: object) -> object:
    return value.strip().strip("\"'").lower() if isinstance(value, str) else value


def _patterns(value: object) -> object:
    if isinstance(value, str):
        return re.findall(r"""[^\s,;"']+""", value)
    return () if value is None else value


def _isa_name(value: object) -> object:
    word = _plain_word(value)
    return word.replace("-", "").replace("_", "") if isinstance(word, str) else word


_Switch = Annotated[bool, BeforeValidator(_plain_word)]


class Flags(BaseModel):
    model_config = ConfigDict(frozen=True)

    use_stride_kernel: _Switch = True
    """When it is off, no `STRIDED` kernel is chosen, not even one of yours. Views are copied for the other kernels."""
    use_stride_compute_kernel: _Switch = True
    """When it is off, the built-in `STRIDED` kernels decline every call, except those of `contiguous`."""
    use_accuracy_compatible_kernel: _Switch = False
    """Adam and AdamW give the same bits on a GPU as torch's fused optimizers. CPU kernels keep denormal moments."""
    enable_api_kernel_fallback: _Switch = True
    """A GPU call that no GPU kernel fits runs on a CPU kernel, with one `FallbackWarning` for each op and dtype.

    When it is off, such a call raises `NotFoundError`.
    """
    forbid_copies: _Switch = False
    """A call that needs a copy of more than one element raises `CopyForbiddenError`, before anything is written."""
    disabled_kernels: Annotated[tuple[str, ...], BeforeValidator(_patterns)] = ()
    """Kernels to skip, as shell patterns such as `*_avx2`. It takes a list, or a string with commas."""
    check_nan_inf: _Switch = False
    """An output with NaN or inf raises `NonFiniteError`, after it is written. Each call waits for the GPU."""
    cpu_isa: Annotated[Literal["auto", "avx512", "avx2", "baseline", "off"], BeforeValidator(_isa_name)] = "auto"
    """The widest instruction set to use: `avx512`, `avx2` or `baseline`. `off` leaves only the NumPy kernels."""
    emulate_gpu: _Switch = False
    """Triton's interpreter runs the GPU kernels on the CPU. This flag is read from the environment only.

    torch tensors then count as being on `gpu:0`, and NumPy arrays stay on the host. Import phi before Triton.
    A CPU build of torch comes without Triton, which `pip install ".[triton]"` brings.
    `TRITON_INTERPRET=1` does not replace this flag: with it alone, phi's kernels refuse CUDA tensors.
    """


def _flag_name(spelling: str) -> str:
    return str(spelling).lower().removeprefix(_PREFIX.lower())


def _known_name(spelling: str) -> str:
    if (name := _flag_name(spelling)) not in Flags.model_fields:
        raise InvalidArgumentError(unknown("flag", name, Flags.model_fields))
    return name


def _expected(error: ValidationError) -> str:
    problem = error.errors()[0]
    if problem["type"].startswith("bool"):
        return "1 or 0, true or false, or on or off"
    return str(problem.get("ctx", {}).get("expected", "kernel names, in a list or in a string with commas"))


def _validated(values: Mapping[str, object]) -> dict[str, Any]:
    checked = {}
    for spelling, value in values.items():
        name = _known_name(spelling)
        try:
            checked[name] = getattr(Flags.model_validate({name: value}), name)
        except ValidationError as error:
            raise InvalidArgumentError(f"flag {spelling} is {value!r:.100}; expected {_expected(error)}") from None
    return checked


def _from_environment() -> dict[str, Any]:
    ours = {}
    for variable, value in os.environ.items():
        if not variable.upper().startswith(_PREFIX) or not value.strip():
            continue
        name = _flag_name(variable)
        if name in Flags.model_fields:
            ours[variable] = value
        # Paddle and gflags share the prefix, so only a near miss is worth a word.
        elif match := nearest(name, Flags.model_fields, cutoff=0.88):
            warnings.warn(f"phi ignores {variable}; did you mean {_PREFIX}{match}?", stacklevel=2)
    try:
        return _validated(ours)
    except InvalidArgumentError as error:
        message = f"in the environment, {error}"
    if _runs_as_the_command():
        print(f"phi: error: {message}", file=sys.stderr)
        sys.exit(2)
    raise InvalidArgumentError(message)


def _runs_as_the_command() -> bool:
    """Python imports this package before any of the command's own code could catch an error."""
    program, *arguments = sys.argv or [""]
    if program == "-m":  # until the module is found
        return sys.orig_argv[-1 - len(arguments)] in ("phi", "-mphi")
    return os.path.basename(program) in ("phi", "phi.exe")


_lock = fork_safe_lock()
_base = _from_environment()
_blocks: dict[object, dict[str, Any]] = {}  # the open `with` blocks, oldest first
_listeners: list[Callable[[], None]] = []
_current = Flags(**_base)

EMULATE_GPU = _current.emulate_gpu
if EMULATE_GPU:
    if "triton" in sys.modules and not os.environ.get("TRITON_INTERPRET"):
        warnings.warn(
            "emulate_gpu is on, but Triton was imported before phi, so helpers such as tl.sum will fail in your own "
            "kernels; import phi first, or also set TRITON_INTERPRET=1",
            stacklevel=2,
        )
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, so users' kernels are interpreted too


def current_flags() -> Flags:
    return _current


def on_change(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


def get_flags(names: str | Iterable[str] | None = None, /) -> dict[str, Any]:
    """The current value of every flag, in a dict. Give one name or several to get only those."""
    values = _current.model_dump()
    if names is None:
        return values
    return {name: values[_known_name(name)] for name in ([names] if isinstance(names, str) else names)}


def set_flags(values: Mapping[str, object] | None = None, /, **named: object) -> None:
    """Set flags for the whole process. A name may carry the `FLAGS_` prefix, and `phi.get_flags()` lists them."""
    changes = _changes(values, named)
    with _lock:
        _base.update(changes)
        for block in _blocks.values():
            for name in changes:
                block.pop(name, None)
        _publish()


@contextmanager
def flags(values: Mapping[str, object] | None = None, /, **named: object) -> Iterator[None]:
    """Set flags for the whole process until the block ends.

        with phi.flags(forbid_copies=True):
            model(batch)

    The end of the block takes back only the block's own settings.
    """
    token, changes = object(), _changes(values, named)
    with _lock:
        _blocks[token] = changes
        _publish()
    try:
        yield
    finally:
        with _lock:
            del _blocks[token]
            _publish()


def _changes(values: Mapping[str, object] | None, named: Mapping[str, object]) -> dict[str, Any]:
    if not isinstance(values, Mapping | None):
        raise InvalidArgumentError(f"flags are set as name=value or from a dict, not from {values!r:.100}")
    changes = _validated({**(values or {}), **named})
    if changes.get("emulate_gpu", EMULATE_GPU) != EMULATE_GPU:
        raise InvalidArgumentError(
            "flag emulate_gpu is read from the environment only: set FLAGS_emulate_gpu before importing phi"
        )
    return changes


def _publish() -> None:
    global _current
    values = dict(_base)
    for block in _blocks.values():
        values.update(block)
    updated = Flags(**values)
    if updated != _current:
        _current = updated
        for listener in _listeners:
            listener()
