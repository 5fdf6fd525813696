"""The model suite. Each file is one family: it defines `NETWORK`, a class, and `VARIANTS`, its configs."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from exporters.errors import ExportError
from exporters.names import FAMILY_OF, SUITE, check_choice

if TYPE_CHECKING:
    from exporters.network import Network


def skeleton(name: str, settings: Mapping[str, Any] | None = None) -> "Network":
    """Build a network without its weights. `settings` replace fields of its config."""
    check_choice("model", name, SUITE)
    family = import_module(f"exporters.suite.{FAMILY_OF[name]}")
    published = family.VARIANTS[name]
    defaults = asdict(published)
    changes = {}
    for key, value in (settings or {}).items():
        check_choice(f"{name} setting", key, defaults)
        if isinstance(defaults[key], int) and not (isinstance(value, int) and value > 0):
            raise ExportError(f"{name}: {key} is {value!r}, but must be a whole number above 0.")
        # JSON has no tuples.
        value = tuple(value) if isinstance(value, list) else value
        if value != defaults[key]:
            changes[key] = value
    if "checkpoint" in defaults and changes.keys() - family.NETWORK.options:
        changes.setdefault("checkpoint", None)
    return family.NETWORK.skeleton(replace(published, **changes))
