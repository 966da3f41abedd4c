"""Launch loops on a mock of CUDA's driver, directly and through Triton, and print as JSON what each launch passes.

It is a script because the mock stays loaded. It takes a folder to build in, and "all" for every kind of loop.
"""

import ctypes
import itertools
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia

from phi.kernels.gpu.loop_spec import Extents, LoopPass
from phi.kernels.gpu.loops import cuda_driver, launchers
from phi.kernels.gpu.loops.compiler import compile_loop
from phi.kernels.gpu.loops.triton_internals import target_named
from phi.kernels.lowering.tiling import leaves
from tests.kernels import compile_ahead

STREAM = 0x5EA
# Triton's own header says where a launch's fields are, and the binary's PTX how wide its parameters are.
MOCK = """
#include <cuda.h>
#include <string.h>
unsigned long long fields[12], values[512];
int widths[512];
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
    unsigned long long given[] = {(size_t)function, (size_t)c->hStream, c->gridDimX, c->gridDimY, c->gridDimZ,
        c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes, (size_t)extra, c->numAttrs,
        c->numAttrs && c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            && c->attrs->value.programmaticStreamSerializationAllowed == 1};
    memcpy(fields, given, sizeof given);
    memset(values, 0, sizeof values);
    for (int at = 0; widths[at]; at++) memcpy(values + at, parameters[at], widths[at]);
    return 0;
}
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)1; return 0; }
CUresult cuDriverGetVersion(int *version) { *version = 13000; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute _, CUdevice __) { *value = 200000; return 0; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute _, CUfunction __) { *value = 1024; return 0; }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule _, const char *__) { *f = (CUfunction)(1ull << 40); return 0; }
"""


def load_mock(folder):
    """Each other function that Triton calls does nothing."""
    backend, library = Path(nvidia.__file__).parent, folder / "libcuda.so.1"
    called = set(re.findall(r"\b(cu[A-Z]\w+)\(", "".join(each.read_text() for each in backend.glob("driver.*"))))
    idle = (name + version for name in called if f" {name}(" not in MOCK for version in ("", "_v2"))
    (folder / "mock.c").write_text(MOCK)
    (folder / "idle.c").write_text("".join(f"int {name}() {{ return 0; }}\n" for name in idle))
    options = ["-shared", "-fPIC", f"-I{backend / 'include'}", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run(["cc", *options, folder / "mock.c", folder / "idle.c"], check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    loaded, active = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL), nvidia.CudaDriver()
    active.get_current_device, active.get_current_stream = lambda: 0, lambda _: STREAM
    active.get_current_target = lambda: target_named("sm_90")
    triton.runtime.driver.set_active(active)
    return loaded


def both_launches(driver, spec):
    binary = compile_loop(spec)
    cuda_driver.load_directly(binary, spec, 0)
    positions = itertools.count()
    groups = {name: tuple(next(positions) for _ in group) for name, group in spec.pointer_groups.items()}
    addresses = tuple((1 << 44) + 256 * at for at in range(next(positions)))
    numbers = tuple(0.1 * (at + 1) for at in range(spec.numbers))
    integers = [(1 << int(kind[1:]) - 2) + at for at, kind in enumerate(leaves(spec.geometry))]
    work = LoopPass(spec, 0, groups, tuple(range(spec.numbers)), None)
    widths = [int(bits) // 8 for bits in re.findall(rf"\.param \.\w(\d+).* {binary.name}_param_", binary.asm["ptx"])]
    (ctypes.c_int * 512).in_dll(driver, "widths")[: len(widths) + 1] = [*widths, 0]
    fields, values = (ctypes.c_uint64 * 12).in_dll(driver, "fields"), (ctypes.c_uint64 * 512).in_dll(driver, "values")

    def passed(launch):
        fields[0] = 0
        launch(Extents([7], integers), (), addresses, numbers)
        return {"launch": fields[:10], "attributes": fields[10:], "parameters": values[: len(widths)]}

    load = partial(launchers.load_passes, [work], torch.device("cuda", 0), len(addresses), len(numbers))
    with mock.patch.object(launchers, "_binary", return_value=binary):
        direct = passed(load())
        with mock.patch.object(launchers, "direct_launch", return_value=None):
            return {"direct": direct, "triton": passed(load()), "given": len((*addresses, *numbers, *integers))}


def main(folder, which=""):
    calls = [compile_ahead.specs_of("adamw_", "float32", "float32", scalars="cpu")[-1:]]
    if which == "all":
        calls += [*compile_ahead.strided_calls().values(), *compile_ahead.row_calls().values()]
        calls += [compile_ahead.small_state_launches(), compile_ahead.lazy_rows_launches()]
    driver = load_mock(Path(folder))
    with mock.patch.object(cuda_driver, "current_stream", return_value=STREAM):
        json.dump([both_launches(driver, spec) for specs in calls for spec in specs], sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
