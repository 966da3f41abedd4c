"""What a benchmark run records. This is the format of its JSON."""

import platform
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel

from phi.testing.timer.timing import Timing

Unit = Literal["ms", "s", "GiB", "bytes"]


class Race(BaseModel):
    """Contestants that were timed in turns. The first is the yardstick for the others."""

    title: str
    timings: list[Timing]
    bytes_moved: int | None = None  # what the work must read and write; the yardstick copies as much
    table: str | None = None  # races that name the same one are its rows
    unit: Unit | None = None  # in which a table shows them. Times are stored in µs

    @classmethod
    def of(cls, title: str, table: str, figures: Mapping[str, float], unit: Unit) -> "Race":
        """From one figure for each contestant."""
        rounded = {name: round(each, 5) for name, each in figures.items()}
        timings = [Timing(name=name, median=each, low=each, high=each) for name, each in rounded.items()]
        return cls(title=title, table=table, timings=timings, unit=unit)


class Fact(BaseModel):
    name: str
    value: str


class Results(BaseModel):
    machine: str
    software: str
    races: list[Race] = []
    facts: list[Fact] = []

    def matching(self, pattern: str) -> list[Race]:
        """By their full names, which start with any table's."""
        return [x for x in self.races if re.match(pattern, f"{x.table}: {x.title}" if x.table else x.title)]

    def updated(self, newer: "Results") -> "Results":
        """With the races and facts of a run of some suites, each in place of any of its name."""
        if (newer.machine, newer.software) != (self.machine, self.software):
            raise ValueError(f"{newer.machine} with {newer.software} is not {self.machine} with {self.software}")
        races = {(race.table, race.title): race for race in (*self.races, *newer.races)}
        facts = {fact.name: fact for fact in (*self.facts, *newer.facts)}
        return self.model_copy(update={"races": [*races.values()], "facts": [*facts.values()]})

    def write(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=1, exclude_none=True) + "\n", encoding="utf-8")

    @classmethod
    def for_device(cls, device: torch.device) -> "Results":
        software = f"Python {platform.python_version()}, torch {torch.__version__}"
        if device.type == "cuda":
            software += f", Triton {metadata.version('triton')}"
            return cls(machine=torch.cuda.get_device_name(device), software=software)
        software += f", llvmlite {metadata.version('llvmlite')}"
        return cls(machine=f"{_cpu_name()}, {torch.get_num_threads()} threads", software=software)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text(), re.MULTILINE)) if info.exists() else {}
    if "model name" not in fields:
        return f"{platform.machine()} CPU"
    return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
