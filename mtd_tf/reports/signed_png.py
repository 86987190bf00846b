"""A PNG that notes a digest of its own pixels, so that neither a user's picture nor an edited one is taken for ours."""

import hashlib
import io
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

STICKER = ".sticker.png"
"""Ends the name of a report's sticker."""
_KEY = "mtd-tf"


def _digest(picture: Image.Image) -> str:
    return hashlib.sha256(picture.tobytes()).hexdigest()


def signed_png(pixels: Any) -> bytes:
    """The file for a grey or RGB array of bytes."""
    picture, notes, content = Image.fromarray(pixels), PngImagePlugin.PngInfo(), io.BytesIO()
    notes.add_text(_KEY, _digest(picture))
    picture.save(content, "PNG", pnginfo=notes)
    return content.getvalue()


def is_signed(path: Path) -> bool:
    """Whether the file holds what `signed_png` made."""
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return _KEY in picture.info and picture.info[_KEY] == _digest(picture)
    except (OSError, Image.DecompressionBombError):
        return False
