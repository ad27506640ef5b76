"""Pretrained image encoders: pictures in, unit-length feature vectors out."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from flipdial.data.images import Photo, open_image
from flipdial.errors import UserError
from flipdial.precision import lowered
from flipdial.settings import FeatureSettings

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CPU_BATCH, GPU_BATCH = 32, 128
DOWNLOADS = 16  # at once, from S3


def _vgg16(repository: str) -> nn.Module:
    """torchvision's VGG-16 up to its penultimate layer."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision.models import vgg16

    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    state = {name: value for name, value in weights.items() if name.startswith("features.")}
    for stored, layer in (("pre_logits.fc1", 0), ("pre_logits.fc2", 3)):  # stored as convolutions
        state[f"classifier.{layer}.weight"] = weights[f"{stored}.weight"].flatten(1)
        state[f"classifier.{layer}.bias"] = weights[f"{stored}.bias"]
    with torch.device("meta"):
        network: nn.Module = vgg16(init_weights=False)
    network.set_submodule("classifier.6", nn.Identity())
    network.load_state_dict(state, assign=True)
    return network


def _vgg16_grid(repository: str) -> nn.Module:
    """VGG-16 up to conv4_3, averaged in each quarter of the picture. It keeps the places and colours that fc7 drops."""
    layers: Any = _vgg16(repository).features
    return nn.Sequential(*layers[:23], nn.AdaptiveAvgPool2d(2), nn.Flatten())


def _siglip(repository: str) -> nn.Module:
    from transformers import SiglipModel

    # Loaded whole, since the vision model alone prints a warning for each of the text model's weights.
    return SiglipModel.from_pretrained(repository).vision_model


def _dinov2(repository: str) -> nn.Module:
    from transformers import Dinov2Model

    return Dinov2Model.from_pretrained(repository)


@dataclass(frozen=True)
class Pretrained:
    repository: str
    load: Callable[[str], nn.Module]
    mean_and_deviation: tuple[tuple[float, ...], tuple[float, ...]]
    embed: Callable[[nn.Module, Tensor], Tensor]


ENCODERS = {
    "vgg16": Pretrained("timm/vgg16.tv_in1k", _vgg16, IMAGENET, lambda network, pixels: network(pixels)),
    "vgg16-grid": Pretrained("timm/vgg16.tv_in1k", _vgg16_grid, IMAGENET, lambda network, pixels: network(pixels)),
    "siglip": Pretrained(
        "google/siglip-base-patch16-224",
        _siglip,
        ((0.5,) * 3, (0.5,) * 3),
        lambda network, pixels: network(pixels, interpolate_pos_encoding=True).pooler_output,
    ),
    "dinov2": Pretrained(
        "facebook/dinov2-small", _dinov2, IMAGENET, lambda network, pixels: network(pixels).pooler_output
    ),
}


class ImageEncoder:
    def __init__(self, settings: FeatureSettings, device: torch.device) -> None:
        self.pretrained, self.device = ENCODERS[settings.encoder], device
        try:
            network = self.pretrained.load(self.pretrained.repository)
        except OSError as error:
            raise UserError(
                f"could not fetch {self.pretrained.repository} from Hugging Face ({error}). Download it with "
                "`hf download` on a machine that can, and point HF_HOME at a copy of that cache."
            ) from None
        self.network = network.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.side, self.batch_size = settings.image_size, CPU_BATCH if device.type == "cpu" else GPU_BATCH
        self._mean, self._deviation = 255 * torch.tensor(self.pretrained.mean_and_deviation, device=device)

    def pixels(self, image: Photo) -> np.ndarray:
        """The central square, scaled: (side, side, 3) bytes. Cut out first, so that no shape of picture is costly."""
        return np.asarray(ImageOps.fit(open_image(image), (self.side, self.side), Image.Resampling.BILINEAR))

    def batches(self, images: Sequence[Photo]) -> Iterator[np.ndarray]:
        """The images' features, (images, size), a batch at a time. The next batch is decoded meanwhile."""
        size = self.batch_size
        local = all(isinstance(image, str | Path | bytes | Image.Image) for image in images)
        with ThreadPoolExecutor(torch.get_num_threads() if local else DOWNLOADS) as pool:

            def decode(start: int) -> Iterator[np.ndarray]:
                return pool.map(self.pixels, images[start : start + size])

            upcoming = decode(0)
            for start in range(size, len(images) + size, size):
                prepared, upcoming = list(upcoming), decode(start)
                yield self.encode(np.stack(prepared))

    def __call__(self, images: Sequence[Photo]) -> np.ndarray:
        return np.concatenate(list(self.batches(images)))

    @torch.inference_mode()
    def encode(self, pixels: np.ndarray) -> np.ndarray:
        """pixels: (images, side, side, 3). They go to the device as bytes, and are channels-last as they come."""
        scaled = (torch.from_numpy(pixels).to(self.device) - self._mean) / self._deviation
        with lowered(self.device):
            features = self.pretrained.embed(self.network, scaled.permute(0, 3, 1, 2))
        return nn.functional.normalize(features.float(), dim=1).cpu().numpy()
