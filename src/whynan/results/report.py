"""The report of a whole run, and its versioned JSON file."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from whynan.results import codec, files
from whynan.results.codec import FormatError
from whynan.results.finding import Finding
from whynan.results.history import History
from whynan.results.spike import Spike

SCHEMA = 1
MAX_BYTES = 32 << 20
MAX_DIMENSIONS = 64


@dataclass(frozen=True, kw_only=True)
class Report:
    findings: tuple[Finding, ...]
    handled: tuple[Finding, ...] = ()
    """Bad values that the program tested and discarded, before it went on with healthy work."""
    notes: tuple[str, ...] = ()
    """What whynan changed or could not do during the run."""
    unchecked: tuple[str, ...] = ()
    """What was not watched, each as a sentence. A report with no finding says nothing about these."""
    spikes: tuple[Spike, ...] = ()
    """Steps whose loss or gradient leapt and stayed finite. They are no findings."""
    command: str = ""
    versions: dict[str, str] | None = None
    history: History | None = None
    complete: bool = True
    """False if the run had not ended when this was written: it is still running, or it was killed."""


def to_json(report: Report) -> str:
    return json.dumps({"schema": SCHEMA, **codec.encode(report)}, allow_nan=False) + "\n"


def save(report: Report, path: Path) -> None:
    files.write_atomically(path, to_json(report).encode())


def load(path: Path) -> Report:
    """Return the report in a file, or raise a FormatError that says what is wrong with it."""
    data = files.read_json(path, MAX_BYTES)
    schema = data.get("schema") if isinstance(data, dict) else None
    if type(schema) is not int or schema < 1:
        raise FormatError(f"{path} is not a whynan report: it has no schema number")
    if schema > SCHEMA:
        raise FormatError(f"{path} has a newer schema than {SCHEMA}: upgrade whynan to read it")
    try:
        report = codec.decode(Report, data, "report")
        for key, findings in (("findings", report.findings), ("handled", report.handled)):
            for index, finding in enumerate(findings):
                if finding.elements and len(finding.elements.shape) > MAX_DIMENSIONS:
                    where = f"report.{key}[{index}].elements.shape"
                    raise FormatError(f"{where} has more than {MAX_DIMENSIONS} dimensions")
    except FormatError as error:
        raise FormatError(f"{path} is not a valid whynan report: {error}") from None
    return report
