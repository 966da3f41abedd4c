"""The benchmark of a whole step."""

from tests.support import fresh_python
from tools.bench.results import Results


def test_the_benchmark_writes_json(tmp_path):
    options = "--suite=training", "--device=cpu", "--elements=4096", "--rounds=2"
    fresh_python("-m", "tools.bench", *options, "--json", tmp_path / "run.json")
    races = Results.model_validate_json((tmp_path / "run.json").read_bytes()).races
    assert [race.table for race in races] == ["A training step"] * 2 + ["Its peak memory"] * 2
    assert all(each.median > 0 for race in races for each in race.timings)
