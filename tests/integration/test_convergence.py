"""A language model learns as well with small state as with torch's float32 AdamW."""

import torch

from tools.convergence import BASELINE, DOCS, SEEDS, WAYS, Runs, Size, table, train

STORED = Runs.model_validate_json((DOCS / "convergence.json").read_bytes())


def test_the_docs_show_the_stored_runs_and_all_are_within_the_spread():
    assert table(STORED) in (DOCS / "memory.md").read_text(encoding="utf-8")
    assert (STORED.steps, list(STORED.losses)) == (1000, list(WAYS))
    assert all(len(STORED.finals(way)) == SEEDS and STORED.is_within_the_spread(way) for way in WAYS)


def test_a_smaller_model_here():
    size, device = (
        Size(batch=4, context=32, width=64, layers=1, rate=3e-3, checks=1),
        "cuda" if torch.cuda.is_available() else "cpu",
    )
    ways = BASELINE, "all four"
    losses = {way: [train(WAYS[way], seed, size, device) for seed in range(SEEDS)] for way in ways}
    runs = Runs(machine=device, steps=size.steps, losses=losses)
    assert max(runs.finals(BASELINE)) < 2.5  # from ln(256) = 5.5
    assert runs.is_within_the_spread("all four"), table(runs)
