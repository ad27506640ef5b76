"""How a game's results are stored and shown. Nothing heavy is imported here."""

from collections.abc import Callable

from flipdial.evaluation.results import Row

GAMES, SCORES = "games.json", "scores.json"
TITLES = {"mnist": "MNIST Counting Dialog", "guesswhat": "GuessWhat?!", "guesswhich": "GuessWhich"}

# Told the work done and the work in all.
Progress = Callable[[float, float], None]


def game_table(rows: list[Row]) -> list[list[str]]:
    """Success after each turn as a table of text, with its headings first. GuessWhich is told by the percentile."""
    measure, first, places = ("percentile", 0, 1) if "percentile" in rows[0] else ("accuracy", 1, 3)
    turns = [str(turn) for turn in range(first, first + len(rows[0][measure]))]
    table = [["Questioner", "Model", "Questions", f"Turn {turns[0]}", *turns[1:], "Over random"]]
    for row in rows:
        lead = (
            [f"{value:+.{max(2, places)}f}" for value in (row["gain"], *row["gain_interval"])] if "gain" in row else []
        )
        figures = [f"{value:.{places}f}" for value in row[measure]]
        table.append(
            [
                row["questioner"],
                row["answer_model"],
                row["questions"],
                *figures,
                "{} ({} to {})".format(*lead) if lead else "",
            ]
        )
    return table
