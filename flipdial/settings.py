"""Every setting and its default, which is the `small` preset's.

Plain data with no heavy import, so that a cached run can be recognised without loading torch.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

# What --ablate adds to a model's name, and the settings that go with it.
ABLATIONS = {
    "-noimage": {"image": False},
    "-nocaption": {"caption": False},
    "-nocondition": {"image": False, "caption": False},
}


def at_least(low: float, default: float) -> Any:
    return field(default=default, metadata={"low": low})


def on_disk() -> Any:
    """Text that may name a file or folder, whose content then counts as part of the setting."""
    return field(default="", metadata={"path": True})


def share(default: float) -> Any:
    return field(default=default, metadata={"low": 0, "high": 1})


@dataclass(frozen=True)
class SceneSettings:
    train: int = at_least(2, 2000)
    val: int = at_least(1, 150)
    seed: int = at_least(0, 0)


@dataclass(frozen=True)
class SplitSettings:
    """How dev, and val if it has no file, are cut from the train file."""

    dev: float = share(0.04)
    val: float = share(0.1)
    most: int = at_least(1, 1000)
    seed: int = at_least(0, 0)
    version: Literal["files", "0.9"] = "files"


@dataclass(frozen=True)
class VocabSettings:
    min_count: int = at_least(0, 0)
    numbers: Literal["auto", "words", "digits"] = "auto"


@dataclass(frozen=True)
class Word2VecSettings:
    file: str = on_disk()
    size: int = at_least(1, 300)
    epochs: int = at_least(1, 5)


@dataclass(frozen=True)
class CandidateSettings:
    seed: int = at_least(0, 0)


@dataclass(frozen=True)
class FeatureSettings:
    encoder: Literal["vgg16", "vgg16-grid", "siglip", "dinov2"] = "vgg16"
    image_size: int = field(default=224, metadata={"low": 32, "high": 1024})


@dataclass(frozen=True)
class TrainSettings:
    seed: int = at_least(0, 0)
    epochs: int = at_least(1, 3)
    min_steps: int = at_least(0, 0)
    max_steps: int = at_least(0, 0)
    batch_size: int = at_least(1, 32)
    learning_rate: float = at_least(0, 0.002)
    muon_rate: float = at_least(0, 0.015)
    pretrained_rate: float = at_least(0, 0.0003)
    schedule: Literal["constant", "decay"] = "decay"
    weight_decay: float = at_least(0, 0.05)
    clip: float = at_least(0, 1.0)
    caption_dropout: float = share(0.1)
    init: str = on_disk()
    compile: bool = False
    checkpoint_seconds: float = at_least(0, 120.0)


@dataclass(frozen=True)
class ModelSettings:
    """What every model has."""

    # Where `length` comes from the data, it is at least this. Above 0 only for models with no weights by position.
    min_length: ClassVar[int] = 0

    image: bool = True
    caption: bool = True
    length: int = field(default=0, metadata={"low": 0, "high": 2048})
    image_components: int = at_least(1, 128)
    image_dropout: float = share(0.1)
    temperature: float = at_least(0, 0.7)


@dataclass(frozen=True)
class CvaeSettings(ModelSettings):
    layout: Literal["maps", "vectors"] = "vectors"
    embedding: int = at_least(1, 64)
    channels: int = at_least(1, 192)
    latent: int = at_least(1, 32)
    history: int = at_least(0, 3)
    dropout: float = share(0.0)
    score_padding: bool = False
    frequency_bias: bool = True
    posterior_offset: bool = True
    copy: bool = True
    kl_weight: float = at_least(0, 1.0)
    kl_warmup: float = share(0.3)


@dataclass(frozen=True)
class AnswerSettings(CvaeSettings):
    embedding: int = at_least(1, 128)
    dropout: float = share(0.1)


@dataclass(frozen=True)
class BlockSettings(CvaeSettings):
    share_rounds: bool = True
    blank_answers: float = share(0.6)
    masked_layers: int = at_least(0, 0)
    masked_width: int = at_least(0, 32)
    kl_weight: float = at_least(0, 0.3)


@dataclass(frozen=True)
class TransformerSettings(ModelSettings):
    min_length: ClassVar[int] = 40

    base: str = on_disk()
    width: int = at_least(2, 128)
    layers: int = at_least(1, 3)
    heads: int = at_least(1, 4)
    frequent_words: int = at_least(2, 512)
    copy: bool = True
    image_tokens: int = at_least(0, 2)
    image_matches: int = at_least(2, 256)
    image_dropout: float = share(0.0)
    blind: float = share(0.1)
    question_weight: float = at_least(0, 0.2)
    caption_weight: float = at_least(0, 0.1)


@dataclass(frozen=True)
class Recipe:
    """All the settings of one variant."""

    model: ModelSettings
    train: TrainSettings = TrainSettings()
    features: FeatureSettings = FeatureSettings()


@dataclass(frozen=True)
class EvaluateSettings:
    split: Literal["val", "dev", "test"] = "val"
    seed: int = at_least(0, 0)
    prior_samples: int = at_least(1, 64)
    posterior_samples: int = at_least(1, 4)
    writing: bool = True


@dataclass(frozen=True)
class GameSettings:
    """What every game has."""

    games: int = at_least(1, 2000)
    turns: int = at_least(1, 8)
    seed: int = at_least(0, 0)
    confidence: float = share(1.0)


@dataclass(frozen=True)
class TableGameSettings(GameSettings):
    """For games with a fixed set of questions."""

    lookahead: int = at_least(1, 1)
    lookahead_width: int = at_least(2, 3)


@dataclass(frozen=True)
class MnistSettings(TableGameSettings):
    accuracy: float = share(1.0)
    train: int = at_least(1, 30_000)
    candidates: int = at_least(2, 10_000)


@dataclass(frozen=True)
class GuessWhatSettings(TableGameSettings):
    turns: int = at_least(1, 5)
    questions: int = at_least(1, 200)
    epochs: int = at_least(1, 8)
    swap: bool = False
    learn: bool = False


@dataclass(frozen=True)
class GuessWhichSettings(GameSettings):
    games: int = at_least(1, 200)
    turns: int = at_least(1, 10)
    answerer: str = on_disk()
    answer_model: Literal["depA", "indA"] = "depA"
    top: int = at_least(2, 20)
    fluency: float = at_least(0, 0.0)
    prior_epochs: int = at_least(1, 20)
