"""Writing files so that a reader never sees half of one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stretto.errors import StrettoError


@contextmanager
def atomic_path(path: str | os.PathLike[str], is_durable: bool = True) -> Iterator[Path]:
    """A new, empty sibling of ``path`` to write to. It replaces ``path`` on success and is removed on failure.

    If it ``is_durable``, it is on the disk by then, so that not even a power cut leaves half of it.
    """
    target = Path(path)
    # Writers such as np.save choose their format by the suffix, or append one.
    temporary = target.parent / f".stretto-{secrets.token_hex(8)}{target.suffix}"
    try:
        mode = target.stat().st_mode & 0o666 | 0o600 if target.is_file() else 0o666  # A private file stays private.
        temporary.touch(mode, exist_ok=False)  # Unlike mkstemp, this follows the umask.
        yield temporary
        if is_durable:
            with temporary.open("r+b") as file:
                os.fsync(file)
        temporary.replace(target)
    except OSError as error:
        raise StrettoError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()
