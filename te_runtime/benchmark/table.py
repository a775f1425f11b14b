"""Tables as plain text, HTML and Markdown."""

import html
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

# What starts emphasis, code, maths, HTML, a cell, an emoji or a link, bare ones included.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|~$&#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE
)
_BLOCK_MARKUP = re.compile(r"^(\d*)([-+=.)])")


def render(headers: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Cells are never read as markup. Columns after the first `text_columns` align right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(Text(header), justify="left" if index < text_columns else "right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


class Page(NamedTuple):
    heading: list[str]
    headers: list[str]
    cells: list[list[str]]
    notes: list[str]
    text_columns: int

    def text(self) -> str:
        above, below = ("\n".join(map(printable, lines)) for lines in (self.heading, self.notes))
        table = render(self.headers, self.cells, self.text_columns)
        return "\n\n".join(filter(None, [above, table, below]))

    def html(self) -> str:
        """A table between paragraphs. The classes keep a notebook from reading $...$ as TeX."""
        above = "".join(f"<p>{_escaped(text)}</p>" for text in self.heading)
        below = "".join(f"<p>{_escaped(text)}</p>" for text in self.notes)
        body = "".join(self._html_row("td", cells) for cells in self.cells)
        head = self._html_row("th", self.headers)
        table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{above}{table}{below}</div>'

    def markdown(self) -> str:
        """A table between paragraphs, padded so that its source reads well too."""
        rows = [list(map(_literal, cells)) for cells in (self.headers, *self.cells)]
        columns = []
        for index, cells in enumerate(zip(*rows, strict=True)):
            width, is_text = max(3, *map(len, cells)), index < self.text_columns
            pad = str.ljust if is_text else str.rjust
            head, *body = (pad(cell, width) for cell in cells)
            columns.append([head, pad(":", width, "-"), *body])
        table = "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))
        above, below = (map(_paragraph, lines) for lines in (self.heading, self.notes))
        return "\n\n".join([*above, table, *below]) + "\n"

    def _html_row(self, tag: str, cells: list[str]) -> str:
        sides = ["left"] * self.text_columns + ["right"] * (len(cells) - self.text_columns)
        pairs = zip(sides, map(_escaped, cells), strict=True)
        row = "".join(f'<{tag} style="text-align:{side}">{cell}</{tag}>' for side, cell in pairs)
        return f"<tr>{row}</tr>"


def _literal(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _paragraph(text: str) -> str:
    return _BLOCK_MARKUP.sub(r"\1\\\2", _literal(text).strip())


def _escaped(text: str) -> str:
    """Each $ has an element of its own too, for notebooks that ignore those classes."""
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def printable(text: str) -> str:
    """With control characters, which a terminal would act on, spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
