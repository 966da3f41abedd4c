"""Time phi against torch and a plain copy, print the tables, and write them as JSON."""

import argparse
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from rich.console import Console
from rich.markdown import Markdown

import phi
from tools.bench import page, startup, tables
from tools.bench.ops import dropout, elementwise, in_torch, layers, sizes, strided, tracing
from tools.bench.optim import adamw_cpu, adamw_gpu, optimizers, radam, rules, small_state
from tools.bench.results import Fact, Race, Results
from tools.bench.settings import Settings

Suite = Callable[[Settings], Iterator[Race | Fact]]


def _with_transformers(name: str, module: str = "suites") -> Suite:
    """The other suites run without it."""
    return lambda settings: getattr(importlib.import_module(f"tools.bench.training.{module}"), name)(settings)


SUITES: dict[str, dict[str, Suite]] = {
    "training": {"cpu": _with_transformers("cpu_suite"), "cuda": _with_transformers("gpu_suite")},
    "linear_loss": {"cpu": lambda _: iter(()), "cuda": _with_transformers("linear_loss_suite")},
    "optimizers": {"cpu": optimizers.cpu_suite, "cuda": optimizers.gpu_suite},
    "rules": {"cpu": rules.cpu_suite, "cuda": rules.gpu_suite},
    "small_state": {"cpu": small_state.cpu_suite, "cuda": small_state.gpu_suite},
    "fitting": {"cpu": lambda _: iter(()), "cuda": _with_transformers("suite", "fitting")},
    "adamw": {"cpu": adamw_cpu.suite, "cuda": adamw_gpu.suite},
    "radam": {"cpu": radam.cpu_suite, "cuda": radam.gpu_suite},
    "strided": {"cpu": strided.cpu_suite, "cuda": strided.gpu_suite},
    "dropout": {"cpu": dropout.cpu_suite, "cuda": dropout.gpu_suite},
    "elementwise": {"cpu": elementwise.cpu_suite, "cuda": elementwise.gpu_suite},
    "layers": {"cpu": layers.cpu_suite, "cuda": layers.gpu_suite},
    "in_torch": {"cpu": in_torch.cpu_suite, "cuda": in_torch.gpu_suite},
    "sizes": {"cpu": sizes.cpu_suite, "cuda": sizes.gpu_suite},
    "tracing": {"cpu": tracing.suite, "cuda": tracing.suite},
    "debugger": dict.fromkeys(("cpu", "cuda"), _with_transformers("suite", "debugger")),
    "startup": {"cpu": startup.cpu_suite, "cuda": startup.suite},
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="run only this suite; may be repeated")
    parser.add_argument(
        "--device", default="gpu" if torch.cuda.is_available() else "cpu", help="cpu or gpu; default here: %(default)s"
    )
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"), help="default: %(default)s")
    parser.add_argument("--keep", action="store_true", help="keep the races in that file that are not run again")
    parser.add_argument("--elements", type=int, help="of the large tensors; default: 2^27 on a GPU, 2^25 on a CPU")
    parser.add_argument("--rounds", type=int, default=30, help="samples of each contestant; default: %(default)s")
    parser.add_argument(
        "--update-docs", action="store_true", help="measure nothing; rebuild the docs' figures from docs/benchmarks"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 2 or (arguments.elements is not None and arguments.elements < 1):
        parser.error("--rounds must be at least 2, and --elements at least 1")
    try:
        arguments.device = phi.Place(arguments.device).device
    except phi.InvalidArgumentError as error:
        parser.error(str(error))
    if arguments.device.type == "cuda":
        if arguments.device.index >= torch.cuda.device_count():
            parser.error(f"this machine has no {arguments.device}")
        torch.cuda.set_device(arguments.device)
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.update_docs:
        for path, text in page.generated_files().items():
            path.write_text(text, encoding="utf-8")
        return
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    device = arguments.device
    settings = Settings(device, arguments.elements or 1 << (27 if device.type == "cuda" else 25), arguments.rounds)
    results, console = Results.for_device(device), Console()
    stored = Results.model_validate_json(arguments.json.read_bytes()) if arguments.keep else Results.for_device(device)
    stored.updated(results)  # or it raises, before anything is measured
    torch.manual_seed(0)
    for name in arguments.suite or SUITES:
        with console.status(f"Measuring {name}"):
            for result in SUITES[name][device.type](settings):
                if isinstance(result, Race):
                    results.races.append(result)
                else:
                    results.facts.append(result)
        # After each suite, so that a run which is cut off leaves what it has.
        stored.updated(results).write(arguments.json)
    console.print(Markdown(tables.in_full(results)))
    console.print(f"Wrote {arguments.json}", markup=False)


if __name__ == "__main__":
    main()
