"""What one training is given. Plain data, so that the driver can make it without loading torch."""

from dataclasses import dataclass
from pathlib import Path

from flipdial.errors import UserError
from flipdial.settings import Recipe, SplitSettings
from flipdial.storage import Location

FEWEST_DIALOGUES = 2  # for each worker: batch norm needs that many


@dataclass(frozen=True)
class TrainingJob:
    """The paths are the folders of earlier stages, and `out` is where the model goes.

    shares: how many parts each batch is cut into. A worker takes one, or several once other workers have been lost.
    init: a saved model to start from.
    """

    variant: str
    recipe: Recipe
    split: SplitSettings
    tokens: Path
    vocabulary: Path
    vectors: Path
    features: Path | None
    precomputed_features: bool
    out: Path
    checkpoints: Location
    shares: int = 1
    init: Path | None = None


def require_enough_for_each(variant: str, batch: int, workers: int) -> None:
    if workers > 1 and batch < FEWEST_DIALOGUES * workers:
        raise UserError(
            f"{variant}: batches of {batch} dialogues leave fewer than {FEWEST_DIALOGUES} for each of {workers} "
            f"workers. Raise train.batch_size above {FEWEST_DIALOGUES * workers} if the data has that many, "
            "or lower --workers."
        )
