"""Load other packages' ops and kernels, from the entry-point group `phi.kernels`."""

import warnings
from dataclasses import dataclass
from importlib import metadata
from weakref import WeakSet

from phi.core.errors import PluginWarning
from phi.registry.define.kernel import Kernel
from phi.registry.define.op import Op
from phi.registry.define.source import caller
from phi.registry.define.table import all_or_nothing, before_first_lookup, kernels_since, registered, run_deferred

GROUP = "phi.kernels"


@dataclass(frozen=True)
class Plugin:
    name: str
    target: str  # "module" or "module:function"
    distribution: str  # with its version
    ops: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    error: str | None = None  # why it was skipped


_plugins: list[Plugin] = []
plugin_kernels: WeakSet[Kernel] = WeakSet()


def list_plugins() -> list[Plugin]:
    """Every installed plugin, with what it registered or why it was skipped."""
    run_deferred()
    return list(_plugins)


def _load_all() -> None:
    try:
        entries = sorted(metadata.entry_points(group=GROUP), key=lambda entry: (entry.name, entry.value))
    except Exception as error:  # any distribution's metadata may be damaged
        entries = []
        _plugins.append(Plugin("(all)", GROUP, "installed metadata", error=_described(error)))
    try:
        for entry in entries[len(_plugins) :]:
            _plugins.append(_load(entry))
    except KeyboardInterrupt:
        before_first_lookup(_load_all)  # for the rest
        raise
    for plugin in _plugins:  # only now, since a warning may be set to raise
        if plugin.error:
            message = f"phi skipped the plugin {plugin.name} ({plugin.target}, {plugin.distribution}): {plugin.error}"
            warnings.warn(message, PluginWarning, stacklevel=caller()[1])


def _load(entry: metadata.EntryPoint) -> Plugin:
    """Importing a module registers what it has. A function is called, with no arguments."""
    distribution = f"{entry.dist.name} {entry.dist.version}" if entry.dist else "an unknown distribution"
    before = registered()
    try:
        with all_or_nothing():
            target = entry.load()
            if callable(target) and not isinstance(target, Op | Kernel):
                target()
    except (Exception, SystemExit) as error:
        return Plugin(entry.name, entry.value, distribution, error=_described(error))
    ops, kernels = tuple(op.name for op in registered() if op not in before), kernels_since(before)
    plugin_kernels.update(kernels)
    return Plugin(entry.name, entry.value, distribution, ops, tuple(dict.fromkeys(each.name for each in kernels)))


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


# Not on import, so that `import phi` stays quick and a plugin's own module may be the first to import it.
before_first_lookup(_load_all)
