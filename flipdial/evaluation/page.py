"""Self-contained pages, where users' text stays text. `page.head.j2` holds the styles that they share."""

import base64
from functools import cache
from pathlib import Path
from typing import Any

import jinja2


def render(template: str, **values: Any) -> str:
    """template: its path within the library."""
    return _templates().get_template(template).render(**values)


def write_page(file: Path, template: str, **values: Any) -> None:
    file.write_text(render(template, **values), encoding="utf-8")


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parents[1])
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)


def data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
