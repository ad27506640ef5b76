from itertools import permutations

import numpy as np
import pytest

from flipdial.evaluation.generation import repeated
from flipdial.evaluation.metrics import mean_and_interval, ndcg, ranking_metrics


def metrics(scores, truth, relevance=None):
    scores = np.array(scores, dtype=float)
    relevance = np.zeros(scores.shape) if relevance is None else np.array(relevance)
    return {name: np.nanmean(values) for name, values in ranking_metrics(scores, np.array(truth), relevance).items()}


def test_metrics_match_values_worked_out_on_paper():
    descending = list(range(12, 0, -1))
    assert metrics([descending] * 4, [0, 2, 6, 11]) == pytest.approx(
        {"mr": (1 + 3 + 7 + 12) / 4, "mrr": (1 + 1 / 3 + 1 / 7 + 1 / 12) / 4, "r1": 0.25, "r5": 0.5, "r10": 0.75}
    )


def test_ndcg_matches_the_challenges_example():
    assert ndcg(np.array([0.1, 0.9, 0.5, 0.3, 0.2]), np.array([1, 0, 0.4, 0, 0.2])) == pytest.approx(0.186614, abs=1e-6)


def test_ndcg_is_over_the_annotated_rounds_alone():
    assert metrics([[2, 1], [2, 1]], [0, 0], [[1, 0], [0, 0]])["ndcg"] == 1


def test_a_tie_scores_its_mean_over_every_order():
    scores, relevance = np.array([5, 3, 3, 3, 3, 3]), [[0, 1, 0.5, 0, 0.2, 0]]
    orders = [metrics([scores + np.array(order) / 10], [2], relevance) for order in permutations(range(6))]
    expected = {name: np.mean([each[name] for each in orders]) for name in orders[0]}
    assert metrics([scores], [2], relevance) == pytest.approx(expected)


def test_a_score_that_is_not_a_number_is_an_error():
    with pytest.raises(FloatingPointError):
        metrics([[np.nan, 1]], [0])


def test_intervals_resample_dialogues_and_not_rounds():
    by_dialogue = np.random.default_rng(0).normal(size=400)
    mean, (low, high) = mean_and_interval(np.repeat(by_dialogue, 10), np.repeat(np.arange(400), 10))
    assert low < mean < high
    assert (high - low) / 2 == pytest.approx(1.96 * by_dialogue.std() / 20, rel=0.1)


def test_a_question_is_repeated_only_within_its_dialogue():
    assert repeated(["a", "b", "a", "a", "c"], np.array([0, 0, 0, 1, 1])).tolist() == [0, 0, 1, 0, 0]
