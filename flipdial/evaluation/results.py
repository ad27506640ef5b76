"""Result rows: how an evaluation stores them, and how they are shown. Nothing heavy is imported here."""

from pathlib import Path
from typing import Any

from flipdial.evaluation.protocols import PROTOCOLS
from flipdial.files import read_json

EVALUATION, RECIPROCAL_RANKS, SUMMARY = "evaluation.json", "reciprocal_ranks.npy", "summary.json"

Row = dict[str, Any]

# Each metric's heading and decimal places.
METRICS = {
    "mr": ("MR", 1),
    "mrr": ("MRR", 3),
    "r1": ("R@1", 3),
    "r5": ("R@5", 3),
    "r10": ("R@10", 3),
    "ndcg": ("NDCG", 3),
    "ce": ("CE", 1),
    "kld": ("KLD", 1),
    "question_relevance": ("Relevance", 3),
    "dispersion": ("Dispersion", 1),
    "distinct_answers": ("Distinct", 2),
    "repeated_questions": ("Repeated", 2),
    "copied_questions": ("Copied", 2),
}
RANKING_METRICS = ("mr", "mrr", "r1", "r5", "r10", "ndcg")


def collect_rows(evaluations: dict[str, Path]) -> list[Row]:
    """The rows of `results.json`, from each model's evaluation. Baselines' rows carry their own names."""
    return [
        {"model": name} | row for name, folder in evaluations.items() for row in read_json(folder / EVALUATION)["rows"]
    ]


def formatted(metric: str, value: float) -> str:
    return f"{value:.{METRICS[metric][1]}f}"


def summary_tables(rows: list[Row]) -> list[list[list[str]]]:
    """The one-way and the two-way results as tables of text, each with its headings first."""
    two_way = [row for row in rows if row["protocol"] in PROTOCOLS and PROTOCOLS[row["protocol"]].family == "two-way"]
    one_way = [row for row in rows if row not in two_way]
    tables = []
    for chosen, wanted in ((one_way, RANKING_METRICS), (two_way, tuple(METRICS))):
        metrics = [metric for metric in wanted if any(metric in row["metrics"] for row in chosen)]
        table = [["Model", "Protocol", *(METRICS[metric][0] for metric in metrics)]]
        for row in chosen:
            cells = [formatted(name, row["metrics"][name]) if name in row["metrics"] else "" for name in metrics]
            table.append([row["model"], row["protocol"] + " (oracle)" * row.get("oracle", False), *cells])
        if chosen:
            tables.append(table)
    return tables


def markdown_table(table: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [table[0], ["---"] * len(table[0]), *table[1:]])
