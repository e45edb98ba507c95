"""Pictures in the form that ImageNet classifiers take, for the other examples."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def read_picture(path: Path, shape: tuple) -> Image.Image:
    """Upright, in RGB, and cropped and scaled for an input of shape [batch, 3, height, width]."""
    height, width = (size if isinstance(size, int) else 224 for size in shape[2:])
    return ImageOps.fit(ImageOps.exif_transpose(Image.open(path)).convert("RGB"), (width, height))


def as_input(picture: Image.Image) -> np.ndarray:
    return ((np.asarray(picture, np.float32) / 255 - MEAN) / SPREAD).transpose(2, 0, 1)[None]
