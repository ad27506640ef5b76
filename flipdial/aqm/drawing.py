"""Pictures of the candidates that have no photo, as SVG."""

from collections.abc import Iterable
from typing import Any
from xml.etree.ElementTree import Element, tostring

from flipdial.evaluation.page import data_uri


def element(tag: str, text: str = "", **attributes: Any) -> Element:
    made = Element(tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()})
    made.text = text
    return made


def picture(size: int, parts: Iterable[Element]) -> str:
    svg = element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {size} {size}", font_family="sans-serif")
    svg.extend(parts)
    return data_uri("image/svg+xml", tostring(svg))
