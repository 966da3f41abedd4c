"""What needs no GPU. `tests/optim/state/test_offload.py` has the rest."""

from phi.core.memory import pinned


def test_a_containers_limit_counts_as_the_hosts(tmp_path, monkeypatch):
    for name, text in {
        "meminfo": "MemFree: 1 kB\nMemAvailable:  9 kB\n",
        "memory.stat": "anon 100\nfile 70\nshmem 20\n",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(pinned, "_MEMINFO", tmp_path / "meminfo"), monkeypatch.setattr(pinned, "_CGROUP", tmp_path)
    for limit, left in (("max\n", 9216), ("1000\n", 880)):
        (tmp_path / "memory.max").write_text(limit)
        assert pinned.available_bytes() == left
