"""Tell the open traces of work that goes past torch's dispatcher. One set of hooks serves them all."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from phi.core.support.locks import fork_safe_lock
from phi.interop.torch_internals import reporting_compiled_runs, reporting_gpu_calls

COMPILED, REPLAY = "compiled code", "a CUDA graph's replay"
UNDESCRIBED = "a copy of a tensor that is sparse, nested, or of a dtype or on a device that phi lacks"
WAIT, COMPILING = "synchronize", "a compile"
ADVICE = {COMPILED: "trace the model without torch.compile"}

Listener = Callable[[str], None]

_lock = fork_safe_lock()


class _Hooks:
    def __init__(self, install: Callable[[Listener], AbstractContextManager[None]]) -> None:
        self._install, self._installed = install, ExitStack()
        self._listeners: tuple[Listener, ...] = ()

    @contextmanager
    def __call__(self, listener: Listener) -> Iterator[None]:
        with _lock:
            if not self._listeners:
                self._installed.enter_context(self._install(self._tell))
            self._listeners += (listener,)
        try:
            yield
        finally:
            with _lock:
                self._listeners = tuple(each for each in self._listeners if each is not listener)
                if not self._listeners:
                    self._installed.close()

    def _tell(self, what: str) -> None:
        for listener in self._listeners:
            listener(what)


compiled_runs = _Hooks(lambda tell: reporting_compiled_runs(lambda: tell(COMPILED), lambda: tell(COMPILING)))
gpu_calls = _Hooks(lambda tell: reporting_gpu_calls(lambda: tell(REPLAY), lambda: tell(WAIT)))
