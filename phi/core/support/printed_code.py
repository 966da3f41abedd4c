"""Define a function from source that phi has printed."""

import hashlib
import linecache
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def define_function(name: str, source: str, namespace: Mapping[str, Any]) -> Callable[..., Any]:
    """`inspect` finds the source again, which Triton and tracebacks need. Its frames count as phi's own."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    filename = os.path.join(PACKAGE, f"<{name} {digest}>")
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {**namespace, "__name__": f"phi_{name}_{digest}"}
    exec(compile(source, filename, "exec"), scope)
    function: Callable[..., Any] = scope[name]
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function
