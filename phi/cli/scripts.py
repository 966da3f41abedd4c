"""Run a script or a module in this process, as Python would."""

import importlib.util
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from phi.cli.output import FAILED, note
from phi.core.errors import InvalidArgumentError

_INTERRUPTED = 130


def find_script(name: str, is_module: bool) -> Callable[[], object]:
    """What runs it. `sys.path` is the script's from here on."""
    if is_module:
        sys.path[0] = os.getcwd()
        if not name.partition(".")[0] or importlib.util.find_spec(name.partition(".")[0]) is None:
            raise InvalidArgumentError(f"there is no module {name}")
        return partial(runpy.run_module, name, run_name="__main__", alter_sys=True)
    script = Path(name).expanduser()
    if script.stem.rstrip("0123456789") == "python" and script.suffix != ".py":
        raise InvalidArgumentError(f"leave out {name}: phi runs the script itself, as in `phi trace train.py`")
    if not script.is_file():
        raise InvalidArgumentError(f"there is no script {name}")
    sys.path[0] = str(script.resolve().parent)
    return partial(runpy.run_path, str(script.absolute()), run_name="__main__")


def run_to_its_end(script: Callable[[], object], arguments: list[str]) -> int:
    """Returns its exit code, once its threads have ended too."""
    sys.argv = ["", *arguments]  # runpy fills in the first
    code = _exit_code_of(script)
    # As Python does at exit. A plain join would wait for ever for a pool's idle workers.
    if any(not each.daemon and each is not threading.current_thread() for each in threading.enumerate()):
        getattr(threading, "_shutdown", bool)()
    return code


def _exit_code_of(script: Callable[[], object]) -> int:
    try:
        script()
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            note(str(ending.code))
            return FAILED
        return ending.code or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return FAILED
    return 0
