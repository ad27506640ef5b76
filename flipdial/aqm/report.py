"""A game's report: one self-contained page. `report.html.j2` holds its words and layout."""

from pathlib import Path

from flipdial.aqm.results import GAMES, TITLES, game_table
from flipdial.data.folder import DataFolder
from flipdial.evaluation.page import write_page
from flipdial.evaluation.pictures import line_chart, thumbnail
from flipdial.evaluation.results import Row
from flipdial.files import read_json
from flipdial.storage import Location

CARD = (160, 160)


def write_report(game: str, played: Path, images: Location | None, file: Path) -> None:
    results = read_json(played / GAMES)
    rows, cards = results["rows"], [card for sample in results["samples"] for card in sample["cards"].values()]
    if images:
        found = DataFolder(images).images({card["image_id"] for card in cards})
        for card in cards:
            card["picture"] = card["image_id"] in found and thumbnail(found[card["image_id"]], CARD)
    # A question set with one row, such as the fixed baseline, goes in the others' charts.
    sets = {row["questions"]: [each for each in rows if each["questions"] == row["questions"]] for row in rows}
    alone = [own[0] for own in sets.values() if len(own) == 1]
    charts = [
        (name, _chart([*own, *alone], measure))
        for name, own in sets.items()
        for measure in ("percentile", "accuracy")
        if len(own) > 1 and measure in own[0]
    ]
    write_page(file, "aqm/report.html.j2", heading=TITLES[game], table=game_table(rows), charts=charts, **results)


def _chart(rows: list[Row], measure: str) -> str:
    named = {
        f"{row['questioner']}, {row['questions' if row['questioner'] == 'fixed' else 'answer_model']}": row
        for row in rows
    }
    first = int(measure == "accuracy")
    lines = {name: (range(first, first + len(row[measure])), row[measure]) for name, row in named.items()}
    return line_chart(dict(lines), "turn", measure, {name: row[f"{measure}_intervals"] for name, row in named.items()})
