"""The errors that phi raises, and the hint that their messages give for a typo."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_NAMES_IN_TORCH = {
    "mul": "multiply",
    "sub": "subtract",
    "to": "cast",
    "dim": "axis",
    "lr": "learning_rate",
    "eps": "epsilon",
    "weight_decay": "coeff",
    "exp_avg": "moment1",
    "exp_avg_sq": "moment2",
    "p": "dropout_prob",
}


class PhiError(Exception):
    """The base of every error that phi raises."""


class InvalidArgumentError(PhiError, ValueError):
    """An argument, flag or registration is not acceptable. Nothing has been written."""


class UnmetRequirementError(InvalidArgumentError, IndexError):
    """A row fails a function's `require`. It is an `IndexError`, as torch's for a label out of range is."""


class NotFoundError(PhiError, LookupError):
    """There is no such op, or no kernel fits the call."""


class AlreadyExistsError(PhiError, ValueError):
    """An op's name, or a kernel's key and priority, is taken."""


class CopyForbiddenError(PhiError, RuntimeError):
    """A call needs a copy while `forbid_copies` is on."""


class NonFiniteError(PhiError, FloatingPointError):
    """An output holds NaN or inf while `check_nan_inf` is on."""


class UnsupportedError(PhiError, RuntimeError):
    """An optimizer is asked for what it cannot do, or torch or Triton lacks an interface. Nothing has been written."""


class HostMemoryError(PhiError, MemoryError, RuntimeError):
    """The host has too little memory to pin for `offload=True`. No param or state has changed."""


class FallbackWarning(UserWarning):
    """A GPU call ran on a CPU kernel."""


class PatchWarning(UserWarning):
    """A patched model has computed all of its logits after all."""


class PluginWarning(UserWarning):
    """A plugin could not be loaded, and was skipped."""


def nearest(name: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that `name` most likely misspells."""
    by_lowercase = {option.lower(): option for option in known}
    matches = difflib.get_close_matches(str(name)[:100].lower(), by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else None


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """A sentence that refuses `name`, with the nearest known name or else all of them."""
    options = list(known)
    translated = re.sub(r"^\w*[a-z]", lambda word: _NAMES_IN_TORCH.get(word[0], word[0]), str(name)[:100])
    match = translated if translated in options else nearest(name, options)
    hint = f"did you mean {match!r}?" if match else f"expected one of: {', '.join(options) or '(none)'}"
    return f"unknown {what} {name!r:.100}; {hint}"


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put the op or argument that is being worked on in front of any complaint about it."""
    try:
        yield
    except InvalidArgumentError as error:
        if not str(error).startswith(f"{subject}: "):
            error.args = (f"{subject}: {error}",)
        raise


def item_name(name: str, index: int) -> str:
    return f"{name}[{index}]"
