import json
import os
import threading

import pytest

import phi
from tests.support import fresh_python, python


@pytest.fixture(autouse=True)
def _restored():
    before = phi.get_flags()
    yield
    phi.set_flags(**before)


def test_defaults():
    assert phi.get_flags() == {
        "use_stride_kernel": True,
        "use_stride_compute_kernel": True,
        "use_accuracy_compatible_kernel": False,
        "enable_api_kernel_fallback": True,
        "forbid_copies": False,
        "disabled_kernels": (),
        "check_nan_inf": False,
        "cpu_isa": "auto",
        "emulate_gpu": False,
    }


def test_a_block_removes_only_its_own_settings():
    first, second = phi.flags(cpu_isa="avx2", forbid_copies=True), phi.flags(cpu_isa="off")
    first.__enter__()
    second.__enter__()
    phi.set_flags(check_nan_inf=True)
    first.__exit__(None, None, None)  # out of order, as between threads
    assert [phi.get_flags()[name] for name in ("cpu_isa", "forbid_copies", "check_nan_inf")] == ["off", False, True]
    second.__exit__(None, None, None)
    assert [phi.get_flags()[name] for name in ("cpu_isa", "check_nan_inf")] == ["auto", True]


def test_set_flags_inside_a_block_holds_at_once_and_afterwards():
    with phi.flags(cpu_isa="avx2"):
        phi.set_flags({"FLAGS_cpu_isa": "AVX-512"})
        assert phi.get_flags()["cpu_isa"] == "avx512"
    assert phi.get_flags()["cpu_isa"] == "avx512"


def test_a_block_is_process_wide_and_ends_on_an_error():
    seen = []

    def fail():
        with phi.flags(forbid_copies=True):
            thread = threading.Thread(target=lambda: seen.append(phi.get_flags()["forbid_copies"]))
            thread.start()
            thread.join()
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert (seen, phi.get_flags()["forbid_copies"]) == ([True], False)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"forbid_copy": True}, "did you mean 'forbid_copies'"),
        ({"forbid_copies": "maybe"}, "forbid_copies is 'maybe'"),
        ({"cpu_isa": "sse"}, "avx512"),
        ({"disabled_kernels": [3]}, "expected kernel names"),
        ({"emulate_gpu": True}, "environment only"),
    ],
)
def test_a_bad_flag_sets_none(values, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        phi.set_flags(check_nan_inf=True, **values)
    assert not phi.get_flags()["check_nan_inf"]


def test_environment():
    done = python(
        "-c",
        "import json, phi; print(json.dumps(phi.get_flags()))",
        FLAGS_forbid_copies=" True\r",
        FLAGS_USE_STRIDE_KERNEL="off",
        FLAGS_disabled_kernels="a*, b",
        FLAGS_cpu_isa="",
        FLAGS_check_nan_inf_level="3",
        FLAGS_check_naninf="1",
    )
    changed = {"forbid_copies": True, "use_stride_kernel": False, "disabled_kernels": ["a*", "b"]}
    assert json.loads(done.stdout) == phi.get_flags() | changed
    assert "did you mean FLAGS_check_nan_inf?" in done.stderr
    assert "level" not in done.stderr


def test_a_bad_variable_is_named():
    *frames, error = python("-c", "import phi", check=False, FLAGS_emulate_gpu="2").stderr.splitlines()
    assert sum(os.path.dirname(phi.__file__) + os.sep in line and "flags.py" not in line for line in frames) == 1
    assert "InvalidArgumentError: in the environment, flag FLAGS_emulate_gpu is '2'; expected 1 or 0" in error


@pytest.mark.slow
def test_the_command_refuses_a_bad_variable_in_one_line(tmp_path):
    (tmp_path / "phi").write_text("from phi.cli import main\nmain()")
    for run, command in ((fresh_python, ["-m", "phi"]), (python, [tmp_path / "phi"])):
        done = run(*command, "kernels", "add", check=False, FLAGS_cpu_isa="sse")
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert done.stderr.startswith("phi: error: in the environment, flag FLAGS_cpu_isa is 'sse'; expected 'auto'")


def test_flags_are_read_by_name():
    assert phi.get_flags("cpu_isa") == {"cpu_isa": "auto"}
    assert phi.get_flags(["FLAGS_forbid_copies", "cpu_isa"]) == {"FLAGS_forbid_copies": False, "cpu_isa": "auto"}
    with pytest.raises(phi.InvalidArgumentError, match="did you mean 'cpu_isa'"):
        phi.get_flags("cpuisa")


def test_quotes_and_semicolons_are_no_part_of_a_pattern():
    phi.set_flags(disabled_kernels='"add_*;[ab]*, c"')
    assert phi.get_flags()["disabled_kernels"] == ("add_*", "[ab]*", "c")


def test_a_name_alone_sets_nothing():
    with pytest.raises(phi.InvalidArgumentError, match="name=value"):
        phi.set_flags("forbid_copies")


@pytest.mark.slow
def test_emulation_warns_if_triton_came_first():
    pytest.importorskip("triton")
    assert "import phi first" in fresh_python("-c", "import triton, phi", FLAGS_emulate_gpu="1").stderr
