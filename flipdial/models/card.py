"""`model.json`: what a saved model is and how it was trained. Reading it does not load torch."""

from dataclasses import asdict, dataclass
from pathlib import Path

from flipdial.errors import UserError
from flipdial.files import read_json, write_json
from flipdial.models.registry import VARIANTS
from flipdial.settings import DevSettings, FeatureSettings, Recipe, TrainSettings

FORMAT = 1
FILE = "model.json"


@dataclass(frozen=True)
class ModelCard:
    """precomputed_features: it was trained on the user's own features, and not on the recipe's encoder's.
    curves: one entry an epoch. best_epoch: the one, counted from 1, whose weights were kept.
    """

    variant: str
    recipe: Recipe
    dev: DevSettings
    precomputed_features: bool
    shape: dict[str, int]
    curves: list[dict[str, float]]
    best_epoch: int

    def save(self, folder: Path) -> None:
        write_json(folder / FILE, {"format": FORMAT, **asdict(self)})

    @classmethod
    def load(cls, folder: Path) -> "ModelCard":
        if not (folder / FILE).is_file():
            raise UserError(f"{folder}: not a saved model, as it has no {FILE}. A run keeps its models in models/NAME.")
        stored = read_json(folder / FILE)
        try:
            if (version := stored.pop("format")) > FORMAT:
                raise UserError(f"{folder}: saved in format {version}, but this release reads {FORMAT}. Upgrade it.")
            recipe = Recipe(
                type(VARIANTS[stored["variant"]].defaults)(**stored["recipe"]["model"]),
                TrainSettings(**stored["recipe"]["train"]),
                FeatureSettings(**stored["recipe"]["features"]),
            )
            return cls(**stored | {"recipe": recipe, "dev": DevSettings(**stored["dev"])})
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{folder / FILE}: the saved model is damaged: {error!r}") from None
