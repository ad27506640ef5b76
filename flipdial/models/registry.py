"""The variants by name. Model files are named and not imported, so that listing them does not load torch."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from flipdial.settings import AnswerSettings, BlockSettings, ModelSettings, TransformerSettings


@dataclass(frozen=True)
class Variant:
    module: str
    class_name: str
    defaults: ModelSettings

    def model_class(self) -> Any:
        return getattr(import_module(self.module), self.class_name)


VARIANTS = {
    "a": Variant("flipdial.models.answer", "AnswerModel", AnswerSettings()),
    "b": Variant("flipdial.models.block", "BlockModel", BlockSettings()),
    "bar8": Variant("flipdial.models.block", "BlockModel", BlockSettings(masked_layers=8)),
    "bar10": Variant("flipdial.models.block", "BlockModel", BlockSettings(masked_layers=10)),
    "transformer": Variant("flipdial.models.transformer", "TransformerModel", TransformerSettings()),
}
