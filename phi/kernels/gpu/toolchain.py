"""What Triton needs of a machine: it builds small extensions of Python, in C, to reach the GPU's driver."""

import os
import shutil
import sysconfig


def missing_build_tool() -> str | None:
    """A sentence on what is missing, found as Triton looks for it."""
    chosen = os.environ.get("CC")
    if not any(map(shutil.which, ("gcc", "clang") if chosen is None else (chosen,))):
        found = "neither gcc nor clang is on the PATH" if chosen is None else f"CC is {chosen!r}, which is no program"
        return f"Triton needs a C compiler, but {found}. Install one, or name it in CC"
    folders = (sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix"))
    if not any(os.path.exists(os.path.join(folder, "Python.h")) for folder in folders):
        return f"Triton's C compiler needs Python.h, which is not in {folders[0]}. Install python3-dev, or the like"
    return None
