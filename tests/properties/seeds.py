"""From one integer to one case."""

from tests.properties.families import binary, copies, dropout, merged, optimizers, scale, sums
from tests.properties.trial import run_seed

GENERATORS = {
    op: generate
    for family in (binary, copies, dropout, merged, optimizers, scale, sums)
    for op, generate in family.GENERATORS.items()
}
OPS = sorted(GENERATORS)


def op_of(seed):
    """Seeds in a row take the ops in turn."""
    return OPS[seed % len(OPS)]


def check_seed(seed, device):
    run_seed(seed, op_of(seed), GENERATORS[op_of(seed)], device)
