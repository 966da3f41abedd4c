"""Keep a damaged or read-only Triton cache from failing a step."""

import atexit
import functools
import json
import shutil
import struct
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from phi.kernels.gpu.loops.triton_internals import FileCache, cached_by

_BINARIES = (".cubin", ".hsaco", ".so")
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")  # where the two tables that end such a file are, and how long


def tolerant_cache() -> AbstractContextManager[None]:
    """For phi's own compiles."""
    return cached_by(_TolerantCache)


class _TolerantCache(FileCache):
    """A damaged entry is a miss, and so is built again. What cannot be written goes into a folder of this process's."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        try:
            super().__init__(key, override, dump)
        except OSError:
            self.move_to(_private_folder())

    def get_file(self, filename: str) -> str | None:
        path: str | None = super().get_file(filename)
        return path if path and _is_whole(Path(path)) else None

    def get_group(self, filename: str) -> dict[str, str] | None:
        try:
            group: dict[str, str] = super().get_group(filename) or {}
        except (OSError, ValueError):
            return None
        has_binary = any(name.endswith(_BINARIES) for name in group)
        return group if has_binary and all(_is_whole(Path(path)) for path in group.values()) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> Any:
        try:
            return super().put(data, filename, binary)
        except OSError:
            self.move_to(_private_folder())
            return super().put(data, filename, binary)


@functools.cache
def _private_folder() -> str:
    folder = tempfile.mkdtemp(prefix="phi-triton-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _is_whole(path: Path) -> bool:
    """Loading a binary that was cut short could crash the process."""
    try:
        data = path.read_bytes()
        if path.suffix == ".json":
            json.loads(data)
        elif path.suffix in _BINARIES:
            segments, sections, segment_size, segment_count, section_size, section_count = _ELF_TABLES.unpack_from(data)
            ends = segments + segment_size * segment_count, sections + section_size * section_count
            return data.startswith(b"\x7fELF") and bool(max(ends) <= len(data))
    except (OSError, ValueError, struct.error):
        return False
    return bool(data)
