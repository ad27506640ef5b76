import itertools
import math
import re
from pathlib import Path

import pytest
import torch
from torch.nn.functional import one_hot

from flipdial.aqm.belief import AnswerTable, guess, update
from flipdial.aqm.game import TableGame, play
from flipdial.aqm.online import Adaptation
from flipdial.aqm.questioners import DISCOUNT, Aqm, AtRandom


def random_logs(*shape, seed=0):
    return (2 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).log_softmax(dim=-1)


def certain(truth, answers):
    return one_hot(torch.as_tensor(truth), answers).float().log()


def all_targets(truth, answers, table=None):
    """One game for each candidate, against an answerer who never errs."""
    truth = torch.as_tensor(truth)
    targets = torch.arange(truth.shape[1])
    return TableGame(
        table or AnswerTable(certain(truth, answers)),
        torch.zeros(len(targets), len(targets)),
        lambda asked: truth[asked, targets],
    )


def mutual_information(belief, likelihood):
    """By its definition. likelihood[c] maps what is heard to its probability."""
    heard = {key: sum(p * own[key] for p, own in zip(belief, likelihood, strict=True)) for key in likelihood[0]}
    terms = ((p, own[key], heard[key]) for p, own in zip(belief, likelihood, strict=True) for key in heard)
    return sum(p * given * math.log(given / overall) for p, given, overall in terms if p * given > 0)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shared", [True, False])
def test_information_gain_matches_enumeration(seed, shared):
    logs, belief = random_logs(2, 3, 5, 4, seed=seed), random_logs(2, 5, seed=seed + 9)
    logs[:, 0] = certain([0, 1, 1, 3, 0], 4)
    belief[0] = update(belief[:1].masked_fill(torch.arange(5) == 2, -torch.inf), torch.zeros(1, 5))
    _, gain = AnswerTable(logs[0] if shared else logs).predict(belief)
    for game, question in itertools.product(range(2), range(3)):
        rows = [dict(enumerate(row)) for row in logs[0 if shared else game, question].exp().tolist()]
        assert gain[game, question].item() == pytest.approx(
            mutual_information(belief[game].exp().tolist(), rows), abs=1e-5
        )


@pytest.mark.parametrize("shared", [True, False])
def test_looking_two_turns_ahead_matches_enumerating_every_plan(shared):
    logs, belief = (0.5 * random_logs(3, 4, 2)).log_softmax(dim=2), random_logs(1, 4, seed=1)
    table, chances, weights = AnswerTable(logs if shared else logs[None]), logs.exp().tolist(), belief[0].exp().tolist()
    values = Aqm(2, width=3).values(table, belief, torch.ones(1, 3, dtype=torch.bool), 2)[0]
    for first in range(3):
        best = max(
            mutual_information(
                weights,
                [
                    {(a, b): chances[first][c][a] * chances[then[a]][c][b] for a in (0, 1) for b in (0, 1)}
                    for c in range(4)
                ],
            )
            for then in itertools.product(set(range(3)) - {first}, repeat=2)
        )
        assert values[first].item() == pytest.approx(best, abs=1 - DISCOUNT)


def test_lookahead_beats_the_greedy_choice():
    """Nine candidates in a grid. Its row and column find any, but a question with four uneven answers tempts first."""
    rows, columns, tempting = [0, 0, 0, 1, 1, 1, 2, 2, 2], [0, 1, 2] * 3, [0, 0, 1, 0, 0, 1, 2, 2, 3]

    def success(questioner):
        *_, last = play(all_targets([rows, columns, tempting], 4), questioner, turns=2)
        return last.belief.exp().diagonal().mean().item()

    assert success(Aqm()) == pytest.approx((2 + 2 + 2 + 1) / 9, abs=1e-3)
    assert success(Aqm(lookahead=2)) == pytest.approx(1, abs=1e-3)


def test_the_posterior_is_bayes_rule_turn_by_turn():
    belief = torch.tensor([[0.5, 0.25, 0.25]]).log()
    for likelihood in ([0.1, 0.4, 0.2], [0.5, 0.5, 1.0]):
        belief = update(belief, torch.tensor([likelihood]).log())
    assert belief.exp()[0].tolist() == pytest.approx([0.2, 0.4, 0.4])


def test_an_answer_that_was_thought_impossible_does_not_break_the_belief():
    belief = torch.tensor([[0.6, 0.4, 0.0]]).log()
    torch.testing.assert_close(update(belief, torch.full((1, 3), -torch.inf)), belief)
    for likelihood in ([1.0, 0, 0], [0, 1.0, 0], [0, 1.0, 0]):
        belief = update(belief, torch.tensor([likelihood]).log())
    assert guess(belief).item() == 1 and belief[0, 2] == -torch.inf


def test_the_questioner_depends_on_the_answers_alone_and_never_repeats_itself():
    table, heard = AnswerTable(random_logs(5, 6, 3)), torch.tensor([[0, 2, 1, 1, 0]] * 2 + [[1, 0, 2, 2, 1]])
    game = TableGame(table, torch.zeros(3, 6), lambda asked: heard[torch.arange(3), asked])
    assert len(list(play(game, Aqm(), turns=9))) == 5
    asked = torch.stack([questions for questions, _ in game.history], dim=1).tolist()
    assert asked[0] == asked[1] and asked[0][0] == asked[2][0]
    assert all(sorted(own) == [0, 1, 2, 3, 4] for own in asked)


def test_a_game_stops_once_it_is_confident():
    turns = list(
        play(all_targets([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]], 2), Aqm(), 9, confidence=0.9)
    )
    assert sorted(sum(turn.asked.int() for turn in turns).tolist()) == [1, 2, 3, 3]
    assert guess(turns[-1].belief).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("weight", "expected"), [(0, 0), (0.1, 0), (1, 1)])
def test_a_fluent_question_wins_once_it_weighs_enough(weight, expected):
    table = AnswerTable(certain([[0, 0, 1, 1], [0, 0, 0, 1]], 2))  # gains of 0.69 and 0.56
    game = TableGame(table, torch.zeros(1, 4), lambda asked: asked * 0, fluency=torch.tensor([0.1, 0.9]))
    next(play(game, Aqm(fluency=weight), 1))
    assert game.history[0][0].item() == expected


def test_the_random_questioner_is_seeded_and_uses_every_question():
    games = [all_targets(torch.zeros(4, 50, dtype=torch.long), 2) for _ in range(2)]
    for game in games:
        next(play(game, AtRandom(3), 1))
    assert torch.equal(*(game.history[0][0] for game in games)) and set(games[0].history[0][0].tolist()) == {0, 1, 2, 3}


@pytest.mark.parametrize("swapped", [False, True])
def test_online_learning_recovers_from_an_answerer_who_swaps_yes_and_no(swapped):
    truth = (torch.rand(30, 12, generator=torch.Generator().manual_seed(0)) < 0.3).long()
    table, learner, found = AnswerTable((one_hot(truth, 2) * 0.98 + 0.01).log()), Adaptation(2), []
    for _ in range(4):
        game = all_targets(1 - truth if swapped else truth, 2, learner.adapted(table))
        *_, last = play(game, Aqm(), turns=6)
        found.append((guess(last.belief) == torch.arange(12)).float().mean().item())
        learner.learn(table, game.prior, game.history)
    assert found[0] == (0 if swapped else 1) and found[-1] == 1


def test_the_manuals_example_finds_its_animal(capsys):
    (example,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs" / "games.md").read_text(), re.DOTALL
    )
    exec(example, {})
    assert capsys.readouterr().out.endswith("penguin\n")
