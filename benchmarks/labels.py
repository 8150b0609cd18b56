"""Scripts whose right diagnosis is known. docs/measurements.md describes the markers."""

from __future__ import annotations

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

_MARKER = re.compile(r"\s*#@ ?(?P<role>origin|related)? ?(?:fix: (?P<fix>.*))?$")


@dataclass(frozen=True)
class Case:
    name: str
    source: str
    """The script without its markers, on the same lines."""
    mended: str
    expected: dict[str, list[str]]
    """The accepted values of each field of the finding. Empty for a healthy script."""
    origins: frozenset[int]
    related: frozenset[int]


def read_cases(paths: list[Path]) -> list[Case]:
    """The cases in these files and folders that run in one process with what is installed."""
    files = [file for path in paths for file in (sorted(path.glob("*.py")) if path.is_dir() else [path])]
    texts = {file.stem: file.read_text(encoding="utf-8") for file in files}
    return [
        _case(name, text)
        for name, text in texts.items()
        if not _header(text, "ranks") and all(map(importlib.util.find_spec, _header(text, "needs")))
    ]


def _header(text: str, name: str) -> list[str]:
    found = re.search(rf"^# {name}: (.*)", text, re.MULTILINE)
    return found[1].split() if found else []


def _case(name: str, text: str) -> Case:
    lines = text.splitlines()
    markers = {number: marker for number, line in enumerate(lines, 1) if (marker := _MARKER.search(line))}
    bare, mended = list(lines), list(lines)
    for number, marker in markers.items():
        line = bare[number - 1] = mended[number - 1] = lines[number - 1][: marker.start()]
        if marker["fix"]:
            mended[number - 1] = line.removesuffix(line.lstrip()) + marker["fix"]
    fields = (word.partition("=") for word in _header(text, "expect") if word != "healthy")
    return Case(
        name=name,
        source="\n".join([*bare, ""]),
        mended="\n".join([*mended, ""]),
        expected={field: values.split("|") for field, _, values in fields},
        origins=frozenset(number for number, marker in markers.items() if marker["role"] == "origin"),
        related=frozenset(number for number, marker in markers.items() if marker["role"] == "related"),
    )
