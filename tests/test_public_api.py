"""A program that was written against a release keeps working."""

import pytest

from tests import public_api


@pytest.fixture(scope="module")
def today():
    return public_api.interface()


def test_nothing_public_has_changed_or_gone(today):
    if lost := sorted(public_api.stored() - today):
        pytest.fail(
            "Users' programs may rely on these, so bring them back. If you have only added an optional last parameter, "
            "delete its old line from tests/public_api.txt.\n  " + "\n  ".join(lost)
        )


def test_all_that_is_public_is_pinned(today):
    unlisted = public_api.pickled_names() - public_api.stored(public_api.PICKLED)
    if new := sorted(today - public_api.stored() | unlisted):
        pytest.fail(
            "These are new. To promise them for good, run `make docs` and commit the lists. "
            "Otherwise give them an underscore, or add them to INTERNAL in tests/public_api.py.\n  " + "\n  ".join(new)
        )
