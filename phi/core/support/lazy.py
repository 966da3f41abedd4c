"""Attributes that are worked out on first use."""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    lazy = functools.cached_property
else:

    class lazy(functools.cached_property):
        """Without the lock that Python 3.11 shares among all instances, and that a forked child may find held."""

        def __get__(self, instance: object, owner: type | None = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))
