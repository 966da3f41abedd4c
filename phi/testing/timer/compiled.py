"""`torch.compile` as a peer: of a reference, or of the torch ops that an op's own function comes to."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from phi.registry.run import dispatch
from phi.testing.calls.new_code import with_new_code
from phi.testing.calls.samples import Arguments
from phi.testing.checker.references import NoAnswer
from phi.testing.timer.timing import Work


def _traced(call: Work) -> tuple[object, bool]:
    return call(), torch.compiler.is_dynamo_compiling()


def compiled(call: Work) -> Work:
    """One graph for these very shapes. Where torch would run it eagerly, it raises."""
    graph = torch.compile(with_new_code(_traced), fullgraph=True, dynamic=False)

    def work() -> object:
        result, was_compiled = graph(call)
        if not was_compiled:
            raise NoAnswer("torch ran it eagerly; its compiler is off, or has suppressed an error")
        return result

    try:
        work()
        work()  # its first call may have changed what it reads, as by filling a cache
        with torch.compiler.set_stance("fail_on_recompile"):  # or a sample would time the compiler
            work()
    except NoAnswer:
        raise
    except Exception as error:  # torch's first line is often just a heading
        cause = [line.strip() for line in str(error).splitlines() if line.strip()][:2]
        raise NoAnswer(f"it raised {type(error).__name__}: {' - '.join(cause):.400}") from error
    return work


def in_torch_ops(op: str, arguments: Arguments) -> Work:
    """A call of an op that was made from a function, with nothing of phi's left in it or in its backward pass."""
    from torch.fx.experimental.proxy_tensor import make_fx  # it takes a while to import

    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}

    def call(*given: torch.Tensor) -> Any:
        result = dispatch(op, (), arguments | dict(zip(tensors, given, strict=True)))
        return tuple(result) if isinstance(result, tuple) else result

    # No loop can read a functionalized tensor. On fake ones, a rounding would be traced as bit operations.
    graph: Callable[..., Any] = make_fx(torch.func.functionalize(call))(*(x.detach() for x in tensors.values()))
    return partial(graph, *tensors.values())
