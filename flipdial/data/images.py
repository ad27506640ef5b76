"""Opening pictures upright and in RGB, however they were saved."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from flipdial.errors import UserError
from flipdial.limits import JPEG_PIXELS, OTHER_PIXELS
from flipdial.storage import Location

# A file, a file's content, or an image that is already open.
Photo = str | Location | bytes | Image.Image

# Not all that Pillow knows: some of its formats start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
ENOUGH = (1024, 1024)  # of a large JPEG to decode


def open_image(source: Photo) -> Image.Image:
    if isinstance(source, Image.Image):
        return _upright_rgb(source)
    if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit is below the largest phone cameras'
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, JPEG_PIXELS)
    file = Path(source) if isinstance(source, str) else source
    try:
        with (
            io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as content,
            Image.open(content, formats=FORMATS) as image,
        ):
            limit = JPEG_PIXELS if image.format in ("JPEG", "MPO") else OTHER_PIXELS
            if image.width * image.height > limit:
                raise ValueError(f"it has {image.width} × {image.height} pixels, and the limit is {limit:,}")
            image.draft(None, ENOUGH)
            return _upright_rgb(image)
    except UnidentifiedImageError:
        problem = f"it is none of {', '.join(FORMATS)}"
    except Image.DecompressionBombError:
        problem = f"it has more pixels than the limit of {JPEG_PIXELS:,}"
    except (OSError, ValueError, SyntaxError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    raise UserError(f"{'the file' if isinstance(file, bytes) else file}: cannot be read as an image: {problem}")


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
