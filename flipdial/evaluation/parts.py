"""An evaluation in parts: how a split is cut up, and how the parts' measurements become results.

The cuts depend on the split alone, so the scores do not depend on how many workers shared the parts.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, TypedDict

import numpy as np

from flipdial.data.dialogues import Candidates
from flipdial.evaluation.job import EvaluationJob
from flipdial.evaluation.metrics import Measured, mean_and_interval
from flipdial.evaluation.protocols import PROTOCOLS
from flipdial.evaluation.results import EVALUATION, RECIPROCAL_RANKS
from flipdial.files import write_json

# Enough parts to share out, each of a size that is worth a batch and quick to do again.
PARTS, SMALLEST, LARGEST = 16, 40, 512
COLLAPSED_BELOW = 0.5  # nats a round
ACTIVE_ABOVE = 0.01  # nats a unit

# By name: values, and the dialogue of each.
Listed = dict[str, tuple[list[float], list[int]]]


class Part(TypedDict):
    """What was measured on some dialogues. kl: each latent unit's sum over `latents` latents."""

    protocols: dict[str, Listed]
    shuffled: Listed
    rounds: int
    kl: list[float]
    latents: int
    examples: dict[str, list[Any]]


def cut_into_parts(dialogues: int) -> list[range]:
    count = int(np.ceil(dialogues / np.clip(dialogues / PARTS, SMALLEST, LARGEST)))
    return [range(*ends) for ends in pairwise(dialogues * number // count for number in range(count + 1))]


def listed(measured: Measured, first: int) -> Listed:
    """As plain numbers, with the dialogues counted from `first`."""
    return {
        name: (values[~np.isnan(values)].tolist(), (first + dialogue[~np.isnan(values)]).tolist())
        for name, (values, dialogue) in measured.items()
    }


def combine(job: EvaluationJob, parts: list[Part]) -> None:
    """Write the evaluate stage's result from every part, in order."""
    candidates = Candidates.load(job.candidates, job.settings.split)
    measured = {name: _joined(part["protocols"][name] for part in parts) for name in parts[0]["protocols"]}
    np.save(job.out / RECIPROCAL_RANKS, next(iter(measured.values()))["mrr"][0])
    falls = {what: mean_and_interval(*each) for what, each in _joined(part["shuffled"] for part in parts).items()}
    evaluation = {
        "rows": [
            job.row(name, candidates, values) | ({"oracle": True} if PROTOCOLS[name].oracle else {})
            for name, values in measured.items()
        ],
        "latent": _latent_use(parts) if parts[0]["latents"] else None,
        "shuffled": {
            what: {"fall": fall, "interval": interval, "ignored": interval[0] <= 0}
            for what, (fall, interval) in falls.items()
        },
        "examples": parts[0]["examples"],
    }
    write_json(job.out / EVALUATION, evaluation)


def _joined(pieces: Iterable[Listed]) -> Measured:
    joined: Listed = {}
    for piece in pieces:
        for name, (values, dialogue) in piece.items():
            so_far = joined.setdefault(name, ([], []))
            so_far[0].extend(values)
            so_far[1].extend(dialogue)
    return {name: (np.array(values), np.array(dialogue)) for name, (values, dialogue) in joined.items()}


def _latent_use(parts: list[Part]) -> dict[str, Any]:
    kl = np.sum([part["kl"] for part in parts], axis=0)
    per_round = float(kl.sum() / sum(part["rounds"] for part in parts))
    active = int((kl / sum(part["latents"] for part in parts) > ACTIVE_ABOVE).sum())
    return {"kl": per_round, "active": active, "units": len(kl), "collapsed": per_round < COLLAPSED_BELOW}
