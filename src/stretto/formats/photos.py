"""Photos as a viewer shows them, read from files and folders with Pillow."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np

from stretto.errors import InputError, StrettoError
from stretto.formats.cutting import spread
from stretto.graph import Graph, Node

if TYPE_CHECKING:
    from PIL.Image import Image

Photo: TypeAlias = "str | os.PathLike[str] | bytes | IO[bytes] | Image | np.ndarray"

# Pillow knows more formats, but hands some of them to other programs.
FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
}
SUFFIXES = {suffix for suffixes in FORMATS.values() for suffix in suffixes}
NO_PREPROCESS = "the model has no preprocess net; attach one with --preprocess (in Python, preprocess=)"
STRIP = 128  # Lines to copy at once. All of a large photo would take twice as long, in fresh memory.
DRAFT_MARGIN = 2  # A draft keeps this many times the pixels of the resized photo along each axis.


def read_photo(photo: Photo, draft_for: int = 0) -> np.ndarray:
    """RGB bytes of the shape ``[1, height, width, 3]``, upright, with anything transparent laid over white.

    A photo is a path, a file's content, a Pillow image, or bytes as ``[height, width]`` with up to four channels.
    If it will be resized to a side of ``draft_for``, a much larger one is shrunk as it is read, which is faster.
    """
    if isinstance(photo, np.ndarray):
        if photo.dtype != np.uint8 or photo.shape[:-3] not in [(), (1,)]:
            raise InputError(f"a photo must be uint8 [height, width, channels], not {photo.dtype} {[*photo.shape]}")
        photo = photo.reshape(photo.shape[-3:])
        if photo.shape[2:] == (3,):
            return photo[None]
        photo = photo[..., 0] if photo.shape[2:] == (1,) else photo
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise StrettoError("reading photos needs Pillow: pip install pillow") from error
    name = os.fspath(photo) if isinstance(photo, str | os.PathLike) else "the photo"
    try:
        if isinstance(photo, np.ndarray | Image.Image):
            image = ImageOps.exif_transpose(Image.fromarray(photo) if isinstance(photo, np.ndarray) else photo)
            return _pixels(image, draft_for)
        with Image.open(io.BytesIO(photo) if isinstance(photo, bytes) else photo, formats=[*FORMATS]) as opened:
            if draft_for:
                opened.draft(None, (DRAFT_MARGIN * draft_for,) * 2)
            ImageOps.exif_transpose(opened, in_place=True)
            return _pixels(opened, draft_for)
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{name} is not a photo in one of the formats {', '.join(FORMATS)}") from error
    except (OSError, ValueError, TypeError, SyntaxError, AttributeError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def _pixels(image: Image, draft_for: int) -> np.ndarray:
    image = _in_rgb(image)
    if draft_for and (factor := min(image.size) // (DRAFT_MARGIN * draft_for)) > 1:
        image = image.reduce(factor)
    pixels = np.empty((1, image.height, image.width, 3), np.uint8)
    for top in range(0, image.height, STRIP):
        pixels[0, top : top + STRIP] = np.asarray(image.crop((0, top, image.width, min(top + STRIP, image.height))))
    return pixels


def _in_rgb(image: Image) -> Image:
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255.
        levels, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= levels.min() <= levels.max() <= white:
            raise ValueError(f"its levels are not from 0 to {white}")
        image = Image.fromarray(np.rint(levels * np.float32(255 / white)).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):  # Viewers also do without a profile that is damaged.
            return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply(
                image
            )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def is_photo_file(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path).suffix.lower() in SUFFIXES


def _photos_in(folder: Path) -> list[Path]:
    """In a folder and those within it, except what is hidden: that is where thumbnails and metadata are kept."""
    found: list[Path] = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "@"))]
        found += [Path(parent, name) for name in files if is_photo_file(name) and not name.startswith(".")]
    return sorted(path for path in found if path.is_file())


def photos_among(samples: object) -> Sequence[Photo]:
    """The photos of a folder, a file or a list of files; none if the samples are of another kind."""
    if isinstance(samples, str | os.PathLike) and Path(samples).is_dir():
        return _photos_in(Path(samples))
    files: Sequence[Any] = samples if isinstance(samples, Sequence) and not isinstance(samples, str) else [samples]
    return files if all(map(is_photo_file, files)) else []


def photo_feeds(node: Node, photos: Sequence[Photo], limit: int) -> list[dict[str, np.ndarray]]:
    """For up to ``limit`` of them, spread evenly. They are drafts, or a camera's photos would take gigabytes."""
    feeds = []
    for photo in spread(photos, limit):
        try:
            feeds.append({node.input(0).name: read_photo(photo, max(node.attrs["size"] or [0]))})
        except InputError as error:
            warnings.warn(f"{error}; it is skipped", stacklevel=2)
    if not feeds:
        raise InputError("none of the photos among the samples can be read")
    return feeds


def photo_node(graph: Graph) -> Node | None:
    """What the graph's preprocess net became."""
    return next((node for node in graph.nodes[:1] if node.op == "Photo"), None)
