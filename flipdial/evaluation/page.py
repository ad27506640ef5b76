"""Self-contained pages, where users' text stays text. `page.head.j2` holds the styles that they share."""

import base64
from pathlib import Path
from typing import Any

import jinja2


def write_page(file: Path, template: str, **values: Any) -> None:
    """template: its path within the library."""
    loader = jinja2.FileSystemLoader(Path(__file__).parents[1])
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    file.write_text(pages.get_template(template).render(**values), encoding="utf-8")


def data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
