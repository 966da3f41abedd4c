"""List phi's public interface, a line for each promise. `make docs` adds new lines to the stored lists.

Only names, kinds and defaults are listed, and nothing that a class inherits from another library, so the list is the
same with any version of Python, torch, pydantic and typer.
"""

import inspect
from enum import Enum
from pathlib import Path

import pydantic
import torch
import typer

import phi
from phi.cli import app
from phi.cli.check import Outcome
from phi.cli.doctor import Diagnosis, SmokeTest
from phi.core.flags import Flags
from phi.debug import records, summary
from phi.debug.explain import Explanation
from phi.debug.reports.comparison import Change, Comparison
from phi.debug.step import report
from phi.debug.torch_copies import TorchCopy
from phi.debug.trace import Trace
from phi.registry.define import plugins
from phi.registry.define.op import Op
from phi.registry.define.source import is_built_in, source_of
from phi.registry.define.table import registered
from phi.registry.observe.event import Compile, Event, Times
from phi.registry.plan.route import Candidate, Transform, TransformKind
from phi.testing.checker.guarded import Kind
from phi.testing.timer.bench_report import KernelTiming
from phi.testing.timer.timing import Timing

STORED = Path(__file__).with_suffix(".txt")
PICKLED = STORED.parent / "stored" / "pickled_names.txt"
MODULES = [phi, phi.functor, phi.nn, phi.optim, phi.testing]

# What functions return, and the models behind the JSON. Users read these, and never make or import one.
RESULTS = [
    *(Explanation, Candidate, Transform, TransformKind, Trace, Event, Times, Compile, TorchCopy, plugins.Plugin),
    *(summary.Summary, summary.CopySite, summary.CallSite, summary.CompileRecord, Timing, KernelTiming),
    *(report.Step, report.Line, report.Sync, report.Unseen, Comparison, Change),
    *(records.PlanRecord, records.TensorRecord, records.KernelRecord, records.CandidateRecord),
    *(records.TransformRecord, records.OverrideRecord, Outcome, Diagnosis, SmokeTest, Op, Kind),
]
MADE_ONLY_BY_PHI = [*RESULTS, phi.Kernel, phi.OutputTensor, phi.Matrix, phi.functor.Value, phi.functor.Program]

# Members that are for phi's other modules, though they have no underscore. They may change.
INTERNAL = {
    "Arg": "dtype_for",
    "BaseModel": "of",
    "Benchmark": "contestants notes title",
    "Comparison": "page",
    "DataType": "arithmetic_type has_numpy_dtype",
    "Event": "laps site spans",
    "Explanation": "rejections route",
    "Functor": "first_traces graph roles",
    "Kernel": "aliases check_against fuses objection overrides in_torch_ops may_draw reads_rows reads_signs schema "
    "stacked_on",
    "MergedOptimizer": "profile_hook_step",
    "Op": "argument_names has_gradient infer unread_for",
    "OutputTensor": "memory written",
    "Program": "depths element_operands family in_place nodes_of only pruned skip with_inputs",
    "Report": "merged",
    "Summary": "notes",
    "Sweep": "title",
    "TensorList": "items places",
    "TorchCopy": "is_of_a_param remedy site",
    "Trace": "admit count follower overlook",
    "Value": "index instruction is_input tracer",
}
_SET_BY_INIT = {Op: ["name"], Trace: ["dropped", "events"]}
_PLUMBING = {"__init__", "__new__", "__post_init__", "__repr__", "__deepcopy__", "__getstate__", "__setstate__"}
_PLUMBING |= {"__getattr__"}


def interface():
    lines = [line for module in MODULES for line in _module(module)]
    lines += [line for kind in RESULTS for line in _class(f"result {kind.__name__}", kind)]
    lines += [f"flag {name} = {field.default!r}" for name, field in Flags.model_fields.items()]
    lines += [line for op in registered() if is_built_in(op.source) for line in _op(op)]
    return {*lines, *_commands(), *_torch_ops(), f"entry points {plugins.GROUP}"}


def pickled_names():
    """The module and the name by which a pickle refers to each public class and function."""
    values = [*RESULTS, *(getattr(module, name) for module in MODULES for name in module.__all__)]
    return {f"{x.__module__} {x.__name__}" for x in values if inspect.isclass(x) or inspect.isfunction(x)}


def stored(path=STORED):
    return set(path.read_text(encoding="utf-8").splitlines())


def _module(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.isclass(value):
            yield from _class(path, value)
        elif inspect.isfunction(value):
            yield from _signature(path, value)
        else:
            yield path


def _signature(path, function, skip=0):
    """A keyword-only parameter has a line of its own, so that a new one changes no other."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    bare = [each.replace(annotation=each.empty, default=_plain(each.default)) for each in parameters]
    yield f"{path}{inspect.Signature([each for each in bare if each.kind is not each.KEYWORD_ONLY])}"
    yield from (f"{path}(*, {each})" for each in bare if each.kind is each.KEYWORD_ONLY)


def _plain(default):
    if type(default) is tuple:
        return tuple(map(_plain, default))
    return default.value if isinstance(default, Enum) else default


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "phi"


def _class(path, kind):
    yield path
    exported = [getattr(module, name) for module in MODULES for name in module.__all__]
    for base in kind.__mro__[1:]:
        is_foreign = not _is_ours(base) and any(base in each.__bases__ for each in filter(_is_ours, kind.__mro__))
        if base is not object and (is_foreign or any(base is each for each in exported)):
            yield f"{path} derives from {base.__module__.partition('.')[0]}.{base.__name__}"
    if issubclass(kind, Enum):
        yield from (f"{path}.{name} = {member.value!r}" for name, member in kind.__members__.items())
    elif issubclass(kind, tuple):
        yield f"{path} unpacks as {', '.join(kind._fields)}"
    members = _members(kind)
    maker = members.get("__init__") or members.get("__new__")
    if maker and kind not in MADE_ONLY_BY_PHI and not issubclass(kind, Enum):
        yield from _signature(path, inspect.unwrap(maker), skip=1)
    hidden = {name for each in kind.__mro__ for name in INTERNAL.get(each.__name__, "").split()}
    for name, member in members.items():
        if name.startswith("_"):
            is_written = inspect.isfunction(member) and is_built_in(source_of(member))
            if name.endswith("__") and is_written and name not in _PLUMBING:
                yield f"{path}.{name}"
        elif name not in hidden and not isinstance(member, Enum):
            is_method = inspect.isfunction(member)
            yield from _signature(f"{path}.{name}", member, skip=1) if is_method else [f"{path}.{name}"]


def _members(kind):
    members = dict.fromkeys(_SET_BY_INIT.get(kind, ()))
    for each in filter(_is_ours, reversed(kind.__mro__)):
        members |= dict.fromkeys(inspect.get_annotations(each)) | dict(vars(each))
    if issubclass(kind, pydantic.BaseModel):
        return {name: member for name, member in members.items() if not name.startswith("model_")}
    if issubclass(kind, Enum):
        return {name: member for name, member in members.items() if name not in kind.__members__}
    return members


def _op(op):
    inputs = (name + "[]" * spec.many + "?" * spec.optional for name, spec in op.inputs.items())
    yield f"op {op.name}({', '.join(inputs)}) -> {', '.join(op.outputs)}"
    for name, spec in op.attributes.items():
        yield f"op {op.name}(*, {name}{'' if spec.default is inspect.Parameter.empty else f'={spec.default!r}'})"
    if op.inplace:
        yield f"op {op.name}_ writes {', '.join(op.inplace.values())}"
    if op.grad is not None:
        yield f"op {op.name} has the gradient {op.grad}" if op.grad else f"op {op.name} ignores requires_grad"


def _commands():
    commands = typer.main.get_command(app).commands
    for entry in app.registered_commands:
        defaults = inspect.signature(entry.callback).parameters  # as they are written; click's own vary by version
        parameters = commands[entry.name].params
        arguments = [each for each in parameters if each.param_type_name == "argument"]
        spelled = (each.name.upper() + "..." * (each.nargs < 0) + "?" * (not each.required) for each in arguments)
        yield " ".join(("command phi", entry.name, *spelled))
        for each in parameters:
            if each not in arguments:
                for spelling in (*each.opts, *each.secondary_opts):
                    yield f"command phi {entry.name} {spelling} = {_plain(defaults[each.name].default)!r}"


def _torch_ops():
    """Exported programs name these."""
    for name in ("fused_dropout_act_bias", "fused_dropout_act_bias_grad"):
        schema = getattr(torch.ops.phi, name).default._schema
        yield f"torch.ops.phi.{name}({', '.join(each.name for each in schema.arguments)})"


if __name__ == "__main__":
    for path, lines in {STORED: interface(), PICKLED: pickled_names()}.items():
        path.write_text("".join(f"{line}\n" for line in sorted(stored(path) | lines)), encoding="utf-8")
