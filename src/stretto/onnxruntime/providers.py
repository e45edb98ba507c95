"""Execution providers and devices. Stretto stands in for the CPU's."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

CPU = "CPUExecutionProvider"


def get_available_providers() -> list[str]:
    return [CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def check_providers(providers: Sequence[Any] | None, provider_options: Sequence[dict] | None) -> None:
    """Each is a name, or a name with a dictionary of options. Those that are not available get a warning."""
    entries = [providers] if isinstance(providers, str) else list(providers or ())
    if provider_options and len(provider_options) != len(entries):
        raise ValueError("providers and provider_options must be equally long")
    for entry in entries:
        name = entry[0] if isinstance(entry, tuple | list) and len(entry) == 2 else entry
        if not isinstance(name, str):
            raise ValueError(f"a provider must be a name or a (name, options) pair, not {entry!r}")
        if name != CPU:
            warnings.warn(f"the provider {name!r} is not available; Stretto runs the model on the CPU", stacklevel=3)
