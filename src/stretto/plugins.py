"""Users' own routines and operators: the registry, entry points, and what identifies their code.

Entry points are looked for only when tuning starts, or when a model, a plan or a descriptor names something unknown.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import xxhash

from stretto.errors import OptionError

GROUP = "stretto.plugins"
_CODE_FILE = re.compile(r"\.(py|pyd|dll|dylib|so[.\d]*)$")
Class = TypeVar("Class", bound=type)


class Operator:
    """The meaning of the ONNX nodes whose domain is ``domain`` and whose type is ``name``.

    Each method gets an argument for each input, ``None`` if that is omitted. For several outputs, it returns a list.
    """

    domain: ClassVar[str] = ""
    name: ClassVar[str] = ""

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        self.attrs = attrs

    def shapes(self, *shapes: Any) -> Any:
        """A tuple of sizes. Open sizes take part in arithmetic, and ``None`` is one that depends on the data."""
        return shapes[0]

    def dtypes(self, *dtypes: Any) -> Any:
        return dtypes[0]

    def compute(self, *arrays: Any) -> Any:
        """The reference, in NumPy. Equal inputs must give equal results, and must not be changed."""
        raise NotImplementedError


class Mark(NamedTuple):
    """What a plan or a cache entry remembers of a plug-in."""

    package: str
    digest: str


class Plugin(NamedTuple):
    """A registered class. An operator's ``name`` starts with its domain."""

    name: str
    cls: type
    mark: Mark


_registered: dict[str, Plugin] = {}
_digests: WeakKeyDictionary[type, str] = WeakKeyDictionary()  # Taken once, since files may change after the import.


def register(cls: Class) -> Class:
    """Offer a subclass of ``Routine`` or ``Operator``. A new definition of a class takes the place of the old."""
    name = _name_of(cls)
    if (other := _registered.get(name)) and repr(other.cls) != repr(cls):
        raise OptionError(f"{cls.__qualname__} cannot be registered as {name!r}: {other.cls!r} has that name")
    if cls not in _digests:
        _digests[cls] = _digest(cls)
    _registered[name] = Plugin(name, cls, Mark(_package(cls), _digests[cls]))
    return cls


def unregister(cls: type) -> None:
    """Withdraw a class. Models that use it go on doing so."""
    if (plugin := find(_name_of(cls))) is None or plugin.cls is not cls:
        raise OptionError(f"{cls.__qualname__} is not registered")
    del _registered[plugin.name]


def find(name: str) -> Plugin | None:
    if name not in _registered:
        discover()
    return _registered.get(name)


def routines() -> list[Plugin]:
    discover()
    return [plugin for _, plugin in sorted(_registered.items()) if not issubclass(plugin.cls, Operator)]


def digests(names: Iterable[str]) -> dict[str, str | None]:
    return {name: plugin.mark.digest if (plugin := find(name)) else None for name in names}


def absence(name: str, mark: Mark) -> str:
    """Says that a plug-in which a plan names is not there."""
    return f"{name!r} of the plug-in {mark.package}, which is not installed or registered"


@functools.cache
def discover() -> list[str]:
    """Import the entry points, each a class or a module that registers its own. Returns what went wrong."""
    from importlib.metadata import entry_points

    faults = []
    for point in entry_points(group=GROUP):
        try:
            if isinstance(loaded := point.load(), type):
                register(loaded)
        except Exception as error:
            faults.append(f"the plug-in {point.value} failed to load: {type(error).__name__}: {error}")
    return faults


def _name_of(cls: Any) -> str:
    if not (isinstance(cls, type) and (issubclass(cls, Operator) or hasattr(cls, "params_recipe"))):
        raise OptionError(f"a plug-in is a subclass of stretto.Routine or stretto.Operator, and {cls!r} is neither")
    name, ops = getattr(cls, "name", None), getattr(cls, "ops", None)
    if not (isinstance(name, str) and name.isidentifier()):
        raise OptionError(f"{cls.__qualname__} needs a name of letters, digits and underscores, not {name!r}")
    if issubclass(cls, Operator):
        if cls.domain in ("", "stretto") or cls.domain.startswith("ai.onnx"):
            raise OptionError(f"{cls.__qualname__} needs a domain of its own, such as 'com.example'")
        return f"{cls.domain}.{name}"
    if not ops or isinstance(ops, str):
        raise OptionError(f"{cls.__qualname__} needs ops, a tuple of operators such as ('Conv',), not {ops!r}")
    return name


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _digest(cls: type) -> str:
    """Of all the code in the packages that define a class and its bases. One that is made inside a function, or has
    no file, may depend on anything, and so is like no other."""
    packages = {*map(_package, cls.__mro__)} - {"stretto", *sys.stdlib_module_names} | {_package(cls)}
    files = [_code_files(sys.modules.get(package)) for package in sorted(packages)]
    if "<locals>" in cls.__qualname__ or not all(files):
        return os.urandom(16).hex()
    digest = xxhash.xxh3_128(cls.__qualname__.encode())
    for path in (path for paths in files for path in paths):
        digest.update(xxhash.xxh3_128_digest(path.read_bytes()))
    return digest.hexdigest()


def _code_files(module: Any) -> list[Path]:
    inside = (path for folder in getattr(module, "__path__", ()) for path in Path(folder).rglob("*"))
    paths = {*inside, Path(getattr(module, "__file__", None) or "")}
    return sorted(path for path in paths if _CODE_FILE.search(path.name) and path.is_file())
