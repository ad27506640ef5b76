"""The closing tables of results."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from flipdial.evaluation.results import Row, summary_tables


def print_results(rows: list[Row]) -> None:
    for table in summary_tables(rows):
        print_table(table, words=2, dim="baseline")
    if any(row.get("candidates") == "built" for row in rows):
        print("The candidates were built from training answers, so these are not comparable with published results.")


def print_table(text: list[list[str]], words: int, dim: str) -> None:
    """The first `words` columns hold words, and the rest figures. Rows that start with `dim` are for comparison."""
    headings, *lines = text
    columns = (Column(heading, justify="left" if index < words else "right") for index, heading in enumerate(headings))
    table = Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True)
    for line in lines:
        table.add_row(*line, style="dim" if line[0].startswith(dim) else None)
    # Wide enough that no figure is ever cut short, in a log or a narrow window.
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)
