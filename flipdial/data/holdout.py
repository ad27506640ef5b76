"""Which of the train file's images make up the val split, where that is not a file of its own."""

import hashlib
from collections.abc import Iterable

from flipdial.data.folder import DataFolder
from flipdial.errors import UserError
from flipdial.settings import SplitSettings


def val_is_in_train(folder: DataFolder, settings: SplitSettings) -> bool:
    return settings.version == "0.9" or not folder.find_dialogues("val")


def val_images(folder: DataFolder, settings: SplitSettings, image_ids: Iterable[int]) -> set[int]:
    """image_ids: those of the train file."""
    images = set(image_ids)
    if settings.version == "0.9":
        found = folder.images(images)
        val = {image_id for image_id, path in found.items() if path.name.startswith("COCO_val2014")}
        if len(found) < len(images) or not val:
            raise UserError(
                f"split.version=0.9 cuts {folder.dialogues('train')} by the names of COCO's train2014 and val2014 "
                f"images, but {folder.path} has {len(found)} of its {len(images)} images, and {len(val)} of val2014."
            )
        return val
    # By a hash of each image, so that adding dialogues moves few images from one split to the other.
    order = sorted(images, key=lambda image: hashlib.sha256(f"{settings.seed} {image}".encode()).digest())
    return set(order[: max(1, min(round(settings.val * len(images)), settings.most))])
