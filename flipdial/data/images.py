"""Opening pictures upright and in RGB, however they were saved."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from flipdial.errors import UserError
from flipdial.storage import Location


def open_image(source: str | Location | Image.Image) -> Image.Image:
    if isinstance(source, Image.Image):
        return _upright_rgb(source)
    try:
        with (Path(source) if isinstance(source, str) else source).open("rb") as content, Image.open(content) as image:
            return _upright_rgb(image)
    except UnidentifiedImageError:
        raise UserError(f"{source}: cannot be read as an image: it is in no known format") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{source}: cannot be read as an image: {getattr(error, 'strerror', None) or error}") from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
