"""What a patched module holds, and what the recognisers share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

Kind = Literal["norm", "mlp", "rope", "loss", "lora"]
SWAP, BASE = "phi_swap", "phi_base"  # attributes of a patched module, and of its class


class Refusal(Exception):
    """A layer is left alone, and the message says why."""


class Proofs(dict[Any, Any]):
    """What is known of each class, so that its other instances cost nothing. A loaded model starts anew."""

    def __reduce__(self) -> Any:
        return dict, ()


class Request(NamedTuple):
    kinds: frozenset[Kind]
    keep_logits: bool
    proofs: Proofs


@dataclass(eq=False)
class Swap:
    """`run` takes the place of `original`, and declines a call by returning NotImplemented, with nothing done."""

    original: Callable[..., Any]
    run: Callable[..., Any]
    request: Request
    kind: Kind

    def __deepcopy__(self, _: object) -> "Swap":
        """It holds nothing of its module."""
        return self

    def __reduce__(self) -> Any:
        """Only the request is stored. The code may have changed by the time it is loaded, so it is proved again."""
        return tuple, (([self.kind], self.request.keep_logits, self.request.proofs),)


def swap_of(module: object) -> Swap | None:
    swap: Swap | None = getattr(module, SWAP, None) if hasattr(type(module), BASE) else None
    return swap


def own_class(module: torch.nn.Module) -> type[torch.nn.Module]:
    """As it was before the patch."""
    return getattr(type(module), BASE, type(module))
