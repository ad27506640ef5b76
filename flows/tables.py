"""The closing tables of results."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from flipdial.evaluation.results import Row, summary_tables


def print_results(rows: list[Row]) -> None:
    # Wide enough that no figure is ever cut short, in a log or a narrow window.
    console = Console(markup=False, highlight=False, emoji=False, width=200)
    for headings, *lines in summary_tables(rows):
        columns = (Column(text, justify="left" if index < 2 else "right") for index, text in enumerate(headings))
        table = Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True)
        for line in lines:
            table.add_row(*line, style="dim" if line[0].startswith("baseline") else None)
        console.print(table)
    if any(row.get("candidates") == "built" for row in rows):
        console.print(
            "The candidates were built from training answers, so these are not comparable with published results."
        )
