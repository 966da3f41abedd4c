"""A backward pass has the forward call's arguments, the upstream gradients, and the inputs that require grad."""

from typing import NamedTuple

from phi.testing.calls.samples import Arguments

# No parameter can have such a name.
GRAD = ".grad"  # after an output, its upstream gradient; after an input, the result
WANTED = "requires grad"
COMPILE = "under torch.compile"
SLACK = " ±"  # after one of a reference's results, how far each element may be off besides; inf if it is unknown


class Parts(NamedTuple):
    forward: Arguments
    upstream: Arguments  # by the output's name
    wanted: tuple[str, ...]


def parts_of(arguments: Arguments) -> Parts:
    upstream = {name.removesuffix(GRAD): value for name, value in arguments.items() if name.endswith(GRAD)}
    forward = {x: value for x, value in arguments.items() if x not in (WANTED, COMPILE) and not x.endswith(GRAD)}
    return Parts(forward, upstream, tuple(arguments.get(WANTED, ())))
