"""A page from its sections, and a fragment for a notebook."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jinja2
import msgspec
from markupsafe import Markup

from torchflops.analysis.data import DATA
from torchflops.analysis.render.blocks import Block
from torchflops.errors import printable

Panel = dict[str, Any]
"""What a script needs to draw a table, a tree or a picture. Its `kind` says which."""
_FILES = DATA / "page"
_NAMED_FILES = 2


class Card(NamedTuple):
    title: str
    saving: str
    evidence: str
    change: str
    choices: list[tuple[str, object, str]]
    """For each button: what it narrows by, to which value, and its text."""


@dataclass(frozen=True)
class Section:
    id: str
    title: str
    about: str = ""
    blocks: Sequence[Block] = ()
    cards: Sequence[Card] = ()
    figures: Sequence[Panel] = ()
    panels: Sequence[Panel] = ()
    short_title: str = ""
    """For the list of contents."""


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FILES), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals |= {"printable": printable, "source": lambda file: Markup((_FILES / file).read_text("utf-8"))}
    return environment.get_template(name)


def fragment(blocks: list[Block]) -> str:
    return _template("blocks.html").render(fragment=blocks)


def document(title: str, notes: Sequence[str], sections: Sequence[Section], ledger: Panel | None = None) -> str:
    panels: list[Panel] = []

    def slot(panel: Panel) -> Markup:
        panels.append(panel)
        return Markup(f'<div data-panel="{len(panels) - 1}"></div>')

    def data() -> Markup:
        text = msgspec.json.encode({"panels": panels, "ledger": ledger}, enc_hook=lambda value: value.tolist())
        return Markup(text.decode().replace("<", "\\u003c"))  # or a name could end the script

    return _template("page.html").render(title=title, notes=notes, sections=sections, slot=slot, data=data)


def name_of(files: Sequence[str], folders: int = 0) -> str:
    """Without the other folders, which a page that is passed on should not show."""
    parts = [re.split(r"[/\\]", name.partition("?")[0] if "://" in name else name) for name in files]
    names = list(dict.fromkeys("/".join(each[-1 - folders :]) for each in parts))
    if len(names) <= _NAMED_FILES:
        return ", ".join(names)
    return f"{names[0]} and {len(names) - 1:,} more files"
