"""What one training is given. Plain data, so that the driver can make it without loading torch."""

from dataclasses import dataclass
from pathlib import Path

from flipdial.settings import DevSettings, Recipe


@dataclass(frozen=True)
class TrainingJob:
    """The paths are the folders of earlier stages, and `out` is where the model goes."""

    variant: str
    recipe: Recipe
    dev: DevSettings
    tokens: Path
    vocabulary: Path
    vectors: Path
    features: Path | None
    precomputed_features: bool
    out: Path
