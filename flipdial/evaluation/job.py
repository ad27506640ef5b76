"""What one evaluation is given, and the rows that it gives back. The driver uses this without loading torch."""

from dataclasses import dataclass
from pathlib import Path

from flipdial.data.dialogues import Candidates
from flipdial.evaluation.metrics import Measured, summarise
from flipdial.evaluation.results import Row
from flipdial.settings import EvaluateSettings


@dataclass(frozen=True)
class EvaluationJob:
    """The paths are the folders of earlier stages, and `out` is where the results go."""

    settings: EvaluateSettings
    tokens: Path
    candidates: Path
    vectors: Path
    out: Path

    def row(self, protocol: str, candidates: Candidates, values: Measured) -> Row:
        row: Row = {
            "protocol": protocol,
            "split": self.settings.split,
            "count": len(next(iter(values.values()))[0]),
            **summarise(values),
            "seed": self.settings.seed,
        }
        return row | ({"candidates": "built" if candidates.built else "given"} if "mr" in values else {})
