"""Writing files so that a reader never sees half of one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stretto.errors import StrettoError


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A new, empty sibling of ``path`` to write to. It replaces ``path`` on success and is removed on failure."""
    target = Path(path)
    # Writers such as np.save choose their format by the suffix, or append one.
    temporary = target.parent / f".stretto-{secrets.token_hex(8)}{target.suffix}"
    try:
        temporary.touch(exist_ok=False)  # Unlike mkstemp, this follows the umask.
        yield temporary
        temporary.replace(target)
    except OSError as error:
        raise StrettoError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()
