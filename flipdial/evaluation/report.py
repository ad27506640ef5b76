"""The report stage: one self-contained page. `report.html.j2` holds its words and layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flipdial.data.dialogues import Candidates, Dialogues
from flipdial.data.folder import DataFolder
from flipdial.data.vectors import WordVectors
from flipdial.evaluation.metrics import mean_and_interval
from flipdial.evaluation.page import write_page
from flipdial.evaluation.pictures import line_chart, thumbnail
from flipdial.evaluation.protocols import PROTOCOLS
from flipdial.evaluation.published import published_rows
from flipdial.evaluation.results import EVALUATION, METRICS, RECIPROCAL_RANKS, collect_rows, formatted
from flipdial.files import read_json
from flipdial.models.card import ModelCard
from flipdial.settings import ABLATIONS
from flipdial.storage import Location


@dataclass(frozen=True)
class ReportSources:
    """The folders of earlier stages. `evaluations` has an entry for each model, and may have one for "baselines"."""

    title: str
    split: str
    data: Location
    tokens: Path
    candidates: Path
    vectors: Path
    models: dict[str, Path]
    evaluations: dict[str, Path]
    summary: Sequence[str] = ()


def write_report(sources: ReportSources, file: Path) -> None:
    split, candidates = (
        Dialogues.load(sources.tokens, sources.split),
        Candidates.load(sources.candidates, sources.split),
    )
    evaluations = {name: read_json(folder / EVALUATION) for name, folder in sources.evaluations.items()}
    baselines = evaluations.pop("baselines", None)
    reciprocal_ranks = {name: np.load(folder / RECIPROCAL_RANKS) for name, folder in sources.evaluations.items()}
    cards = {name: ModelCard.load(folder) for name, folder in sources.models.items()}

    write_page(
        file,
        "evaluation/report.html.j2",
        title=sources.title,
        split=sources.split,
        summary=sources.summary,
        dialogues=len(split),
        candidates=candidates,
        vectors=WordVectors.load(sources.vectors).source,
        rows=collect_rows(sources.evaluations),
        published=published_rows(),
        evaluations=evaluations,
        baselines=baselines,
        cards=cards,
        differences=_paired_differences(reciprocal_ranks, candidates),
        curves={name: _curves(card) for name, card in cards.items()},
        by_round=_by_round(reciprocal_ranks, candidates),
        examples=_examples(sources.data, split, max(len(each["examples"]["answers"]) for each in evaluations.values())),
        protocols=PROTOCOLS,
        metrics=METRICS,
        formatted=formatted,
    )


def _paired_differences(reciprocal_ranks: dict[str, np.ndarray], candidates: Candidates) -> list[dict[str, Any]]:
    """Each model's MRR less the question-type baseline's, and less its own ablations', on the same rounds."""
    differences = []
    for name in reciprocal_ranks:
        for other in ("baselines", *(name + suffix for suffix in ABLATIONS)):
            if other in reciprocal_ranks and other != name:
                gain, interval = mean_and_interval(
                    reciprocal_ranks[name] - reciprocal_ranks[other], candidates.dialogue
                )
                differences.append({"model": name, "other": _shown(other), "gain": gain, "interval": interval})
    return differences


def _shown(name: str) -> str:
    return "baseline-question-type" if name == "baselines" else name


def _curves(card: ModelCard) -> list[str]:
    def chart(term: str) -> str:
        epochs = [point["epoch"] for point in card.curves]
        lines = {split: (epochs, [point[f"{split}/{term}"] for point in card.curves]) for split in ("train", "dev")}
        return line_chart(dict(lines), "epoch", f"{term.upper()}, nats a round")

    return [chart(term) for term in ("ce", "kl") if any(point[f"train/{term}"] for point in card.curves)]


def _by_round(reciprocal_ranks: dict[str, np.ndarray], candidates: Candidates) -> list[str]:
    """One chart of the full models, and one for each model that has ablations."""
    rounds = np.unique(candidates.round)

    def chart(names: list[str]) -> str:
        means = {
            name: [reciprocal_ranks[name][candidates.round == round_].mean() for round_ in rounds] for name in names
        }
        return line_chart({_shown(name): ((rounds + 1).tolist(), means[name]) for name in names}, "round", "MRR")

    families = {name: [name + s for s in ABLATIONS if name + s in reciprocal_ranks] for name in reciprocal_ranks}
    full = [name for name in families if not any(name in ablations for ablations in families.values())]
    return [chart(full), *(chart([name, *ablations]) for name, ablations in families.items() if ablations)]


def _examples(data: Location, split: Dialogues, count: int) -> list[dict[str, Any]]:
    texts, image_ids = split.sentences.texts, split.image_ids[:count].tolist()
    folder = DataFolder(data)
    images = folder.images(set(image_ids))
    return [
        {
            "name": folder.image_name(image_id),
            "picture": thumbnail(images[image_id]) if image_id in images else None,
            "caption": texts[split.captions[row]],
            "rounds": [
                (texts[split.questions[row, t]], texts[split.answers[row, t]]) for t in range(split.rounds[row])
            ],
        }
        for row, image_id in enumerate(image_ids)
    ]
