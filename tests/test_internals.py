"""Private interfaces stay in their places, and phi works without them. See docs/reference/internals.md."""

import ast
import ctypes
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import phi
from phi.core import torch_internals
from phi.core.memory import tensor_fields
from phi.optim.torch_internals import step_is_observed
from phi.registry.observe.compiles import triton_compiles
from phi.registry.plan.torch_internals import tensor_matcher
from tests.support import ROOT, python

PLACES = {
    "private name": {
        "core/torch_internals.py",
        "debug/torch_internals.py",
        "interop/torch_internals.py",
        "optim/torch_internals.py",
        "registry/plan/torch_internals.py",
        "core/memory/tensor_fields.py",
        "patching/internals.py",
        "patching/trainer_internals.py",
    },
    # The registry lies below the kernels, and finds Triton's listener without an import.
    "triton": {"kernels/gpu/loops/triton_internals.py", "registry/observe/compiles.py"},
    "llvmlite": {"kernels/cpu/jit/llvm.py"},
}
FREE_TO_USE = re.compile(r"triton(\.(jit|constexpr_function|language(\.\w+)*))?|llvmlite(\.ir(\.\w+)*)?")
OF_PYTHON = {"_asdict", "_exit", "_fields", "_fields_", "_getframe", "_make", "_replace", "_shutdown"}
LOOKUPS = {"attrgetter", "get", "getattr", "hasattr", "import_module", "pop", "setattr"}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def imported_names(node):
    return [f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name for alias in node.names]


def names_in(node):
    """The dotted names that a node imports, spells out, or looks up by a string."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        return imported_names(node)
    if isinstance(node, ast.Attribute):
        owner = node.value.id if isinstance(node.value, ast.Name) else ""
        return [f"{'' if is_private(owner) else owner}.{node.attr}"]
    keys = [node.slice] if isinstance(node, ast.Subscript) else []
    if isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", None)) in LOOKUPS:
        keys = node.args
    return [key.value for key in keys if isinstance(key, ast.Constant) and isinstance(key.value, str)]


def defined_by(node):
    """The name of a function, of a field, or of an attribute that an object gives itself."""
    if isinstance(node, ast.AnnAssign):
        return getattr(node.target, "id", None)
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self":
        return node.attr
    return node.name if isinstance(node, ast.FunctionDef) else None


def strays(sources):
    """A private name is foreign unless phi defines it, so `tensor._version` is found whatever `tensor` is."""
    nodes = [(path, node) for path, source in sources.items() for node in ast.walk(ast.parse(source))]
    own = OF_PYTHON | {defined_by(node) for path, node in nodes if path not in PLACES["private name"]}
    found = []
    for path, node in nodes:
        for name in names_in(node):
            library, *_ = parts = name.split(".")
            if library in PLACES and not FREE_TO_USE.fullmatch(name):
                is_stray = path not in PLACES[library]
            else:
                known = () if library in ("torch", "tl", "ir") else own
                is_stray = path not in PLACES["private name"] and any(is_private(x) and x not in known for x in parts)
            found += [f"{path}:{node.lineno}: {name}"] * is_stray
    return found


def test_private_interfaces_are_used_only_in_their_places():
    package = ROOT / "phi"
    sources = {path.relative_to(package).as_posix(): path.read_text("utf-8") for path in package.rglob("*.py")}
    assert set().union(*PLACES.values()) < set(sources)
    assert strays(sources) == []


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.Generator",
        "torch.cuda._sleep(1)",
        "import torch._dynamo",
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "from torch import _foreach_add",
        "tensor._version",
        "function._dynamo_marked_constant = True",
        "getattr(tensor, '_base', None)",
        "self.__dict__.pop('_step_supports_amp_scaling')",
        "sys.modules['torch._functorch.config']",
        "triton.knobs.runtime",
        "from triton.compiler import ASTSource",
        "tl._experimental_load",
        "from llvmlite import binding",
    ],
)
def test_the_scan_finds(line):
    assert len(strays({"ops/new.py": line})) == 1


def test_this_torch_needs_no_fallback():
    assert [name for name in torch_internals.unusable if torch.cuda.is_available() or "cuda" not in name] == []


@pytest.mark.parametrize("first_seen", [nullcontext, torch.inference_mode, None])
@pytest.mark.parametrize("lazy", [torch._neg_view, torch.conj])
def test_a_lazy_sign_counts_where_torch_has_turned_its_key_off(lazy, first_seen):
    with (first_seen or nullcontext)():
        plain = torch.tensor([1 + 2j, 3 + 4j])
        signed = lazy(plain)
        expected = [each.tolist() for each in (signed, plain, signed)]
    results = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            results.extend(phi.run("scale", each, scale=1.0).tolist() for each in (signed, plain, signed))
            return function(*args, **kwargs)

    with phi.flags(cpu_isa="off"):  # which also starts with no plans
        if first_seen:
            with first_seen():
                phi.run("scale", plain, scale=1.0)
        with Mode():
            torch.empty(0)
    assert results == expected


def test_inference_mode_keeps_its_matcher():
    with torch.inference_mode():
        matches = tensor_matcher([torch.ones(2)])
        assert (matches(torch.zeros(2)), matches(torch.zeros(3))) == (True, False)


def test_zeros_without_memory_are_also_known_by_public_means():
    zeros, freed = torch._efficientzerotensor(3), torch.zeros(3)
    freed.untyped_storage().resize_(0)
    others = torch.zeros(3), torch.zeros(0), freed, torch.zeros(3, device="meta"), torch.zeros(3).to_sparse()
    assert list(map(torch_internals._is_zero_at_null, (zeros, zeros[1:], *others))) == [True] * 2 + [False] * 5


def test_what_cannot_be_read_is_taken_to_be_on():
    from torch._functorch import config

    assert not torch_internals.has_memory_budget()
    with mock.patch.dict(sys.modules, {config.__name__: SimpleNamespace()}):
        assert torch_internals.has_memory_budget()
    assert step_is_observed(SimpleNamespace())


def test_c_functions_that_behave_otherwise_are_not_trusted():
    fields, tensor = tensor_fields.tensor_fields(), torch.zeros(3)
    tensor_fields._try_functions(fields, tensor)
    library = ctypes.CDLL(torch_internals.extension_library())
    other = ctypes.cast(library.aoti_torch_get_numel, ctypes.c_void_p).value
    with pytest.raises(ValueError, match="another way"):
        tensor_fields._try_functions(fields._replace(get_data_ptr=other), tensor)


def test_an_llvmlite_that_builds_otherwise_is_not_used():
    from phi.kernels.cpu.isa import host_features

    with mock.patch("llvmlite.ir.IRBuilder.gep", side_effect=TypeError("no source_etype")):
        assert host_features.__wrapped__() == "LLVM cannot be used: TypeError: no source_etype"


def test_a_listener_of_another_kind_fails_no_call():
    reports = []
    knobs = SimpleNamespace(compilation=SimpleNamespace(listener=lambda **report: reports.append(report)))
    with mock.patch.dict(sys.modules, {"triton.knobs": knobs}):
        with triton_compiles():
            knobs.compilation.listener(source=1)
        del knobs.compilation.listener
        with triton_compiles():
            assert vars(knobs.compilation) == {}
    assert reports == [{"source": 1}]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["missing", "changed"])
def test_results_are_right_through_torchs_fallbacks(how):
    assert python("-m", "tests.without_internals", how, "cpu").stdout == "right\n"


@pytest.mark.cuda
@pytest.mark.parametrize("binary_only", ["0", "1"], ids=["through_the_driver", "through_triton"])
@pytest.mark.no_sanitizer("it compiles in other processes")
def test_results_are_right_through_the_fallbacks_on_a_gpu(binary_only, tmp_path):
    """With no PTX to read, every loop takes Triton's own launch."""
    variables = {"TRITON_STORE_BINARY_ONLY": binary_only, "TRITON_CACHE_DIR": str(tmp_path)}
    assert python("-m", "tests.without_internals", "missing", "cuda", **variables).stdout == "right\n"


CHANGED_TRITON = """
import pytest, triton, phi
from unittest import mock
with mock.patch("triton.runtime.cache.FileCacheManager.put", lambda self, data: None):
    from phi.kernels.gpu.loops.disk_cache import tolerant_cache
from tests.kernels.compile_ahead import compile_loop, has_plain_parameters, specs_of, target_named
spec, target = specs_of("adamw_", "float32", "float32")[-1], target_named("sm_90")

with tolerant_cache():
    assert triton.knobs.cache.manager_class is None
    binary = compile_loop(spec, target)
assert binary.kernel.startswith(b"\\x7fELF") and not has_plain_parameters(binary, spec)

with mock.patch("triton.compile"), pytest.warns(UserWarning, match="ignores enable_fp_fusion and enable_reflect_ftz"):
    compile_loop(spec, target)
with mock.patch("triton.compiler.ASTSource", lambda fn, signature: None):
    with pytest.raises(phi.UnsupportedError, match="cannot compile.*FLAGS_disabled_kernels"):
        compile_loop(spec, target)
print("right")
"""


@pytest.mark.slow
def test_a_triton_that_has_changed(tmp_path):
    pytest.importorskip("triton")
    done = python("-c", CHANGED_TRITON, TRITON_STORE_BINARY_ONLY="1", TRITON_CACHE_DIR=str(tmp_path))
    assert done.stdout == "right\n"
