"""One page for each cause, for `whynan explain` and docs/causes. Nothing here imports torch.

The pages are the TOML files in this folder. After editing one, run
`python -m whynan.reports.causes docs/causes`.
"""

from __future__ import annotations

import difflib
import re
import textwrap
import tomllib
import typing
from dataclasses import dataclass
from importlib import resources

from whynan.results.finding import Cause

CAUSES: tuple[Cause, ...] = typing.get_args(Cause)
ORIGIN_MARK = re.compile(r"  # <- .*")
WIDTH = 100


@dataclass(frozen=True, kw_only=True)
class Page:
    cause: Cause
    summary: str
    mathematics: str
    """Markdown paragraphs, with formulas indented by four spaces."""
    situation: str
    example: str
    """A script that fails. A `# <-` comment marks the line that whynan names."""
    cure: str
    edits: dict[str, str]
    """Text of the example, and what replaces it in the fixed one."""
    advice: list[str]

    @property
    def fixed_example(self) -> str:
        script = ORIGIN_MARK.sub("", self.example)
        for before, after in self.edits.items():
            script = script.replace(before, after)
        return script

    def markdown(self) -> str:
        changes = difflib.ndiff(
            ORIGIN_MARK.sub("", self.example).splitlines(), self.fixed_example.splitlines()
        )
        blocks = [
            f"# {self.cause}",
            _wrap_markdown(self.summary),
            "## The mathematics",
            *map(_wrap_markdown, self.mathematics.strip().split("\n\n")),
            "## A failing example",
            _wrap_markdown(self.situation),
            f"```python\n{self.example}```",
            "## Its fix",
            _wrap_markdown(self.cure),
            "\n".join(["```diff", *(row for row in changes if row[0] in "+-"), "```"]),
            "## In other code",
            "\n".join(_wrap_markdown(f"- {item}", indent="  ") for item in self.advice),
        ]
        return "\n\n".join(blocks) + "\n"


def page(cause: Cause) -> Page:
    text = resources.files(__name__).joinpath(f"{cause}.toml").read_text(encoding="utf-8")
    return Page(cause=cause, **tomllib.loads(text))


def documents() -> dict[str, str]:
    """Return the text of each file of docs/causes, by name."""
    pages = [page(cause) for cause in CAUSES]
    index = [
        "# Causes",
        "",
        "A finding names one of these causes. `whynan explain CAUSE` prints the same page in the terminal.",
        "",
        "| cause | meaning |",
        "| --- | --- |",
        *(f"| [{each.cause}]({each.cause}.md) | {each.summary} |" for each in pages),
        "",
    ]
    texts = {"README.md": "\n".join(index)} | {f"{each.cause}.md": each.markdown() for each in pages}
    banner = (
        "<!-- Written from src/whynan/reports/causes by `python -m whynan.reports.causes docs/causes`. -->\n"
    )
    return {name: banner + text for name, text in texts.items()}


def _wrap_markdown(paragraph: str, indent: str = "") -> str:
    if paragraph.startswith("    "):
        return paragraph
    # A formula stays on one line, where Markdown cannot take its "- " or "* " for the start of a list.
    glued = re.sub(r"`[^`]*`| [-+*/=>] ", lambda match: match[0].replace(" ", "\0"), paragraph)
    filled = textwrap.fill(glued, WIDTH, subsequent_indent=indent, break_on_hyphens=False)
    return filled.replace("\0", " ")
