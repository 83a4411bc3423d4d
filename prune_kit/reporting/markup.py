"""The parts of an HTML page that loads nothing from elsewhere. All text is escaped here."""

import base64
import io
from collections.abc import Callable, Iterable, Sequence
from html import escape
from importlib.resources import files


def document(title: str, parts: Iterable[str]) -> str:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    head = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{escape(title)}</title><style>{style}</style><h1>{escape(title)}</h1>",
    ]
    return "\n".join([*head, *parts, "</html>"])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "<table>" + row("th", header) + "".join(row("td", cells) for cells in rows) + "</table>"


def preformatted(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def image(save: Callable[..., object], description: str) -> str:
    buffer = io.BytesIO()
    save(buffer, format="png")
    return (
        f'<img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'
    )
