"""GuessWhich's prior: how well each image of a pool fits a caption."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from flipdial.aqm.fitting import fit_network
from flipdial.aqm.results import SCORES, Progress
from flipdial.data.dialogues import Dialogues, Sentences
from flipdial.data.features import Features, Rows, load_features
from flipdial.data.vocabulary import PAD, Vocabulary
from flipdial.files import write_json
from flipdial.models.saved import WEIGHTS, best_device
from flipdial.models.whiten import Whiten, spread
from flipdial.settings import TrainSettings

WIDTH, COMPONENTS, LONGEST = 128, 128, 32
SHARPNESS = 10.0
SHARPNESSES = range(2, 32, 2)


class CaptionPrior(nn.Module):
    """Captions and images as directions in one space. Their cosine, times `sharpness`, is the prior's logit."""

    sharpness: Tensor

    def __init__(self, vocabulary: Vocabulary, features: int) -> None:
        super().__init__()
        self.vocabulary, self.whiten = vocabulary, Whiten(features, COMPONENTS)
        self.words = nn.EmbeddingBag(len(vocabulary), WIDTH, padding_idx=PAD)
        nn.init.normal_(self.words.weight, std=0.05)
        self.image = nn.Sequential(
            nn.Linear(self.whiten.size, 2 * WIDTH), nn.GELU(), nn.Dropout(0.2), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.register_buffer("sharpness", torch.tensor(SHARPNESS))

    @classmethod
    def load(cls, folder: Path) -> "CaptionPrior":
        weights = load_file(folder / WEIGHTS)
        prior = cls(Vocabulary.load(folder), len(weights["whiten.mean"]))
        prior.load_state_dict(weights)
        return prior.to(best_device()).eval()

    def encode(self, captions: list[str]) -> Tensor:
        words = self.vocabulary.tokenised(Sentences.of(captions))
        return torch.as_tensor(self.vocabulary.encode(words, LONGEST), device=self.sharpness.device)

    def forward(self, captions: Tensor, features: Tensor) -> Tensor:
        """(captions, images)"""
        return self.sharpness * normalize(self.words(captions)) @ normalize(self.image(self.whiten(features))).T


def fit(out: Path, progress: Progress, tokens: Path, vocabulary: Path, features: Path, epochs: int, seed: int) -> None:
    splits = [Dialogues.load(tokens, split) for split in ("train", "dev")]
    stored, dev = (load_features(features, each.image_ids) for each in splits)

    def images(of: Features, rows: Rows = slice(None)) -> Tensor:
        return torch.as_tensor(of[rows], device=best_device())

    torch.manual_seed(seed)
    prior = CaptionPrior(Vocabulary.load(vocabulary), stored.shape[1]).to(best_device())
    prior.whiten.fit(images(stored, spread(len(splits[0]))))
    captions, dev_captions = (prior.encode(each.texts_of(each.captions)) for each in splits)

    def surprise(logits: Tensor) -> Tensor:
        return cross_entropy(logits, torch.arange(len(logits), device=logits.device))

    def loss(rows: np.ndarray) -> Tensor:
        return surprise(prior(captions[rows], images(stored, rows)))

    fit_network(prior, loss, len(captions), TrainSettings(seed, epochs, batch_size=256, learning_rate=0.003), progress)
    with torch.no_grad():  # as sure as it deserves to be on captions that it has not seen
        cosines = prior(dev_captions, images(dev)) / prior.sharpness
        prior.sharpness.fill_(min(SHARPNESSES, key=lambda sharpness: float(surprise(sharpness * cosines))))
    save_file(prior.state_dict(), out / WEIGHTS)
    prior.vocabulary.save(out)
    write_json(out / SCORES, {"dev/loss": float(surprise(prior.sharpness * cosines))})
