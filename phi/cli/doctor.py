"""`phi doctor`."""

import os
import platform
import warnings
from collections.abc import Iterator
from fnmatch import fnmatchcase
from importlib import metadata

import torch
from pydantic import BaseModel

import phi
from phi.cli.output import AsJson, others_print_to_stderr, progress_bar, show
from phi.core.dense_tensor import wrap
from phi.core.flags import EMULATE_GPU, Flags, current_flags
from phi.core.place import HOST, Place
from phi.debug.text import Printable, columns, counted, size
from phi.kernels.cpu.isa import INSTRUCTION_SETS, can_use
from phi.kernels.gpu.toolchain import missing_build_tool
from phi.registry.define.plugins import Plugin
from phi.testing.calls.targets import has_gpu

_PACKAGES = ("torch", "triton", "llvmlite", "numpy", "pydantic")


class SmokeTest(BaseModel):
    place: str
    kernels: list[str] = []
    error: str | None = None


class Diagnosis(Printable, BaseModel):
    ok: bool
    versions: dict[str, str | None]
    devices: dict[str, str]
    instruction_set: str | None  # the one that generated CPU code uses
    instruction_sets_not_used: dict[str, str]
    flags: dict[str, object]  # those that differ from their defaults
    plugins: list[Plugin]
    smoke_tests: list[SmokeTest]
    hints: list[str]

    def text(self) -> str:
        isa = [self.instruction_set or "none, so the slow reference kernels run"]
        sections = {
            "versions": [", ".join(f"{name} {version or 'missing'}" for name, version in self.versions.items())],
            "devices": [f"{place}: {what}" for place, what in self.devices.items()],
            "instruction set": isa + [f"not {name}: {why}" for name, why in self.instruction_sets_not_used.items()],
            "flags": [f"{name} = {value}" for name, value in self.flags.items()] or ["all at their defaults"],
            "plugins": list(map(_plugin_line, self.plugins)) or ["none"],
            "smoke test": [
                f"{each.place}: " + (f"FAILED: {each.error}" if each.error else f"passed on {', '.join(each.kernels)}")
                for each in self.smoke_tests
            ],
            "hints": self.hints,
        }
        rows = [(title * (not at), line) for title, lines in sections.items() for at, line in enumerate(lines)]
        return "\n".join(columns(rows, indent=""))


def _plugin_line(plugin: Plugin) -> str:
    added = f"{counted(len(plugin.ops), 'op')}, {counted(len(plugin.kernels), 'kernel')}"
    return f"{plugin.name} ({plugin.distribution}): " + (f"SKIPPED: {plugin.error}" if plugin.error else added)


def command(as_json: AsJson = False) -> None:
    """Show versions, devices and plugins, and run a smoke test.

    It exits with 1 if a plugin is broken or a smoke test fails.
    """
    with others_print_to_stderr(), warnings.catch_warnings(action="ignore", category=phi.PluginWarning):
        plugins = phi.list_plugins()
        gpus = range(1 if EMULATE_GPU else torch.cuda.device_count() * has_gpu())
        with progress_bar("Running the smoke tests"):
            tests = list(map(_smoke_test, [HOST, *(Place(f"gpu:{at}") for at in gpus)]))
    verdicts = {isa.name: can_use(isa) for isa in reversed(INSTRUCTION_SETS)}
    used = next((name for name, verdict in verdicts.items() if verdict is True), None)
    defaults = Flags().model_dump()
    packages = {name: _version(name) for name in _PACKAGES}
    diagnosis = Diagnosis(
        ok=not any(each.error for each in plugins) and not any(each.error for each in tests),
        versions={"phi": phi.__version__, "Python": platform.python_version(), **packages},
        devices=dict(_devices()),
        instruction_set=used,
        instruction_sets_not_used={name: why for name, why in verdicts.items() if isinstance(why, str)},
        flags={name: value for name, value in current_flags().model_dump().items() if value != defaults[name]},
        plugins=plugins,
        smoke_tests=tests,
        hints=list(_hints(has_triton=bool(packages["triton"]))),
    )
    show(diagnosis, as_json, failed=not diagnosis.ok)


def _version(package: str) -> str | None:
    if package == "torch":
        return str(torch.__version__)  # which also names its build
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # ROCm's and XPU's torch bring Triton under other names
        return next(map(metadata.version, metadata.packages_distributions().get(package, ())), None)


def _devices() -> Iterator[tuple[str, str]]:
    yield "cpu", f"{platform.machine()}, {counted(torch.get_num_threads(), 'thread')}"
    if EMULATE_GPU:
        yield "gpu:0", "emulated in Triton's interpreter"
    elif not torch.cuda.is_available():
        yield "gpu", f"none: {_why_no_gpu()}"
    else:
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            yield f"gpu:{index}", f"{gpu.name}, {size(gpu.total_memory)}, capability {gpu.major}.{gpu.minor}"


def _why_no_gpu() -> str:
    if not torch.backends.cuda.is_built():
        return "this build of torch is for the CPU only"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"torch finds none with CUDA_VISIBLE_DEVICES={visible!r}"
    return "torch finds no GPU, or no driver that fits its build"


def _hints(has_triton: bool) -> Iterator[str]:
    if not has_gpu():
        yield "without a GPU, `phi explain --device gpu` still shows the plan of a GPU call"
        if has_triton:
            yield "FLAGS_emulate_gpu=1 runs the GPU kernels in Triton's interpreter, for `phi check` too"
    elif not has_triton:
        yield "the GPU kernels need Triton, which is missing; torch's builds for GPUs bring it on Linux"
    if has_triton and not EMULATE_GPU and (missing := missing_build_tool()):
        yield f"for Triton kernels that are written by hand, and on AMD's GPUs, {missing}"
    names = [kernel.name for kernel in phi.list_kernels()]
    for pattern in current_flags().disabled_kernels:
        if not any(fnmatchcase(name, pattern) for name in names):
            yield f"{pattern!r} in disabled_kernels matches no built-in kernel, and none of a plugin"


def _smoke_test(place: Place) -> SmokeTest:
    """An add over a view and an AdamW step, against torch in float64."""
    try:
        x, y = torch.randn(2, 33, 33, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        left, right, zeros = (wrap(each.to(place.device, torch.float32), place) for each in (x, y.T, 0 * x))
        with phi.trace() as trace:
            total = phi.run("phi::add", left, right)
            step = phi.run("adamw", left, right, 0.1, zeros, zeros, None, 0.9, 0.999)
        torch.testing.assert_close(total.data.cpu(), (x + y.T).float())
        expected = x * (1 - 0.1 * 0.01) - 0.1 * y.T / (y.T.abs() + 1e-8)
        torch.testing.assert_close(step.param_out.data.cpu(), expected.float())
    except Exception as error:  # finding it is the point
        return SmokeTest(place=place, error=f"{type(error).__name__}: {error}")
    return SmokeTest(place=place, kernels=[event.kernel.name for event in trace.events])
