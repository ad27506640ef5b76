"""Ranking metrics. A tie counts as its expected value under a random order, so an option's position never matters."""

import numpy as np

from flipdial.data.dialogues import Candidates

RECALL_AT = (1, 5, 10)
RESAMPLES = 1000

# By name: values, and the dialogue of each.
Measured = dict[str, tuple[np.ndarray, np.ndarray]]


def ranking_metrics(scores: np.ndarray, truth: np.ndarray, relevance: np.ndarray) -> dict[str, np.ndarray]:
    """Each round's metrics. scores, relevance: (rounds, options), higher is better. truth: (rounds,).

    NDCG is NaN for a round with no relevant option, and left out if no round has one.
    """
    require_numbers(scores)
    true_score = np.take_along_axis(scores, truth[:, None], axis=1)
    ahead, tied = (scores > true_score).sum(axis=1), (scores == true_score).sum(axis=1)
    harmonic = np.concatenate([[0], np.cumsum(1 / np.arange(1, scores.shape[1] + 1))])
    metrics = {
        "mr": ahead + (tied + 1) / 2,
        "mrr": (harmonic[ahead + tied] - harmonic[ahead]) / tied,
        **{f"r{k}": np.clip(k - ahead, 0, tied) / tied for k in RECALL_AT},
    }
    if len(annotated := np.flatnonzero(relevance.any(axis=1))):
        metrics["ndcg"] = np.full(len(scores), np.nan)
        metrics["ndcg"][annotated] = [ndcg(scores[row], relevance[row]) for row in annotated]
    return metrics


def require_numbers(scores: np.ndarray) -> None:
    if np.isnan(scores).any():
        raise FloatingPointError(f"the scores of {np.isnan(scores).any(axis=1).sum()} rounds are not numbers")


def ndcg(scores: np.ndarray, relevance: np.ndarray) -> float:
    """VisDial's NDCG: linear gain over the top K ranks, K being the number of relevant options."""
    relevant = np.count_nonzero(relevance)
    discount = 1 / np.log2(np.arange(2, relevant + 2))
    _, tie, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    gain_by_rank = np.repeat(np.bincount(tie, relevance) / sizes, sizes)
    return float(gain_by_rank[:relevant] @ discount / (np.sort(relevance)[::-1][:relevant] @ discount))


def mean_and_interval(values: np.ndarray, dialogue: np.ndarray) -> tuple[float, list[float]]:
    """The mean of the values that are not NaN, and its 95% bootstrap interval.

    Whole dialogues are resampled, since a dialogue's rounds are not independent.
    """
    kept = ~np.isnan(values)
    _, group = np.unique(dialogue[kept], return_inverse=True)
    sums, counts = np.bincount(group, values[kept]), np.bincount(group)
    random = np.random.default_rng(0)
    draws = (random.integers(len(sums), size=len(sums)) for _ in range(RESAMPLES))
    means = [sums[drawn].sum() / counts[drawn].sum() for drawn in draws]
    return float(values[kept].mean()), np.quantile(means, [0.025, 0.975]).tolist()


def summarise(values: Measured) -> dict[str, dict[str, object]]:
    """The "metrics" and "intervals" of a result row, from each metric's values and the dialogue of each value."""
    summaries = {name: mean_and_interval(*measured) for name, measured in values.items()}
    return {
        "metrics": {name: mean for name, (mean, _) in summaries.items()},
        "intervals": {name: interval for name, (_, interval) in summaries.items()},
    }


def ranked(scores: np.ndarray, candidates: Candidates) -> Measured:
    """The ranking metrics of these scores, ready for `summarise`."""
    metrics = ranking_metrics(scores, candidates.truth, candidates.relevance)
    return {name: (values, candidates.dialogue) for name, values in metrics.items()}
