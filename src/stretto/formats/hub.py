"""Models on the Hugging Face Hub."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path
from urllib.parse import unquote

from stretto.errors import ModelError

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?/(.*[^/])")


class HubFile:
    """The file at ``hf://owner/repo[@revision]/path``, downloaded to ``path`` in the Hub's own cache."""

    def __init__(self, address: str) -> None:
        if not (match := _ADDRESS.fullmatch(address)):
            raise ModelError(f"{address!r} is not of the form hf://owner/repo[@revision]/path.onnx")
        self._repository, revision, self._name = match.groups()
        self.path = self._download(self._name, revision and unquote(revision))

    def fetch_beside(self, location: str) -> None:
        """Download a weight file, from the same commit even if the branch has moved on."""
        name = posixpath.normpath(posixpath.join(posixpath.dirname(self._name), location))
        self._download(name, self.path.parents[self._name.count("/")].name)

    def _download(self, name: str, revision: str | None) -> Path:
        try:
            from huggingface_hub import hf_hub_download
        except ImportError as error:
            raise ModelError(f"{SCHEME} models need huggingface_hub: pip install huggingface_hub") from error
        try:
            return Path(hf_hub_download(self._repository, name, revision=revision))
        except Exception as error:  # Those of the Hub and of its HTTP client have no other common base.
            cause = " ".join(str(error).split())
            raise ModelError(f"cannot download {name} from {SCHEME}{self._repository}: {cause}") from error
