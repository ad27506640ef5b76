"""The protocols by name. `docs/evaluation.md` defines them."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Protocol:
    """family: whether it ranks by the model's likelihood, ranks by word vectors, or has no question to rank for."""

    family: Literal["likelihood", "w2v", "two-way"]
    title: str
    oracle: bool = False


PROTOCOLS = {
    "lw": Protocol("likelihood", "likelihood weighting"),
    "elbo": Protocol("likelihood", "ELBO"),
    "likelihood": Protocol("likelihood", "likelihood"),
    "calibrated": Protocol("likelihood", "calibrated likelihood"),
    "w2v": Protocol("w2v", "generating"),
    "w2v-recon": Protocol("w2v", "reconstructing", oracle=True),
    "w2v-true-history": Protocol("w2v", "true history, d–qa"),
    "w2v-own-history": Protocol("w2v", "own history, d–qâ"),
    "two-way-block": Protocol("two-way", "block"),
    "two-way-iterative": Protocol("two-way", "iterative, d–q̂â"),
}
