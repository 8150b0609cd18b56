"""How often whynan and other debuggers name the right line: python benchmarks/accuracy.py [CASES...]"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import devices
import torch
from debuggers import DEBUGGERS, SCRIPT, Answer, plain
from labels import Case, read_cases

TIMEOUT = 120
"""Seconds for one script."""
COLUMNS = (
    "right line",
    "wrong line",
    "no line",
    "whole diagnosis",
    "edits",
    "cured",
    "left alone",
    "left out",
)


class Outcome(NamedTuple):
    answer: Answer
    output: str
    messages: str

    @property
    def is_finite(self) -> bool:
        return self.output.endswith("finite: True\n")


def run(source: str, debugger: Callable[[], Answer], device: str) -> Outcome:
    """Run a script in an empty folder, in a fork of this process, which spares importing torch again."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / SCRIPT).write_text(source, encoding="utf-8")
        child = context.Process(target=_child, args=(folder, debugger, device, sender))
        child.start()
        sender.close()
        try:
            if not receiver.poll(TIMEOUT):
                child.kill()
            answer = receiver.recv() if receiver.poll(1) else None
        except EOFError:
            answer = None
        child.join()
        return Outcome(answer, (folder / "1").read_text(), (folder / "2").read_text())


def _child(folder: Path, debugger: Callable[[], Answer], device: str, sender: Connection) -> None:
    os.chdir(folder)
    devices.move_scripts_to(device)
    for stream in (1, 2):
        os.dup2(os.open(str(stream), os.O_WRONLY | os.O_CREAT), stream)
    sender.send(debugger())


def line_of(place: dict[str, Any] | None) -> int | None:
    return place["line"] if place and Path(place["file"]).name == SCRIPT else None


def mistakes(case: Case, finding: dict[str, Any]) -> list[str]:
    origin = finding.get("origin") or {}
    stated = {**finding, "module": origin.get("module")}
    wrong = [
        f"{field} is {stated.get(field)}"
        for field, accepted in case.expected.items()
        if field != "library" and str(stated.get(field)) not in accepted
    ]
    library = (origin.get("library") or {}).get("file", "")
    if not any(part in library for part in case.expected.get("library", [""])):
        wrong.append(f"library is {library or None}")
    if line_of(origin) not in case.origins:
        wrong.append(f"line is {line_of(origin)}")
    named = set(map(line_of, [origin, *finding.get("related", [])]))
    return wrong + [f"line {line} is not named" for line in sorted(case.related - named)]


def edited(source: str, edits: list[dict[str, Any]]) -> str:
    lines = source.splitlines()
    for edit in sorted(edits, key=lambda edit: edit["line"], reverse=True):
        lines[edit["line"] - 1 : edit["end_line"]] = edit["text"].splitlines()
    return "\n".join([*lines, ""])


def grade(case: Case, outcome: Outcome, tally: Counter[str], device: str) -> list[str]:
    """Count one answer, and return what is wrong with it."""
    if not case.expected:
        is_left_alone = outcome.answer is None and outcome.output == run(case.source, plain, device).output
        tally["left alone"] += is_left_alone
        return [] if is_left_alone else ["it was not left alone"]
    finding = outcome.answer or {}
    line, wrong = line_of(finding.get("origin")), mistakes(case, finding)
    tally["no line" if line is None else "right line" if line in case.origins else "wrong line"] += 1
    tally["whole diagnosis"] += not wrong
    if edits := (finding.get("fix") or {}).get("edits"):
        is_cured = run(edited(case.source, edits), plain, device).is_finite
        tally.update(edits=1, cured=is_cured)
        wrong += [] if is_cured else ["its edit is no cure"]
    return wrong


def faulty_label(case: Case, device: str) -> bool:
    """A case must fail as written unless it is healthy, and come out finite with its marked fix."""
    fails = not run(case.source, plain, device).is_finite
    return fails != bool(case.expected) or not run(case.mended, plain, device).is_finite


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[Path(__file__).with_name("cases")])
    parser.add_argument(
        "--device", type=devices.load, default="cpu", help="where the scripts make their tensors"
    )
    parser.add_argument("--only-whynan", action="store_true")
    parser.add_argument("--check-labels", action="store_true", help="test the cases, and no debugger")
    parser.add_argument("--verbose", action="store_true", help="show whynan's reports")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write whynan's mistakes for each case")
    options = parser.parse_args()
    cases = read_cases(options.paths)
    torch.set_num_threads(1)
    if options.device in ("cpu", "sim"):  # It might start a real device, which a fork then could not use.
        torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much more of torch.
    failing = sum(bool(case.expected) for case in cases)
    print(f"torch {torch.__version__}: {failing} failing and {len(cases) - failing} healthy scripts")
    if options.check_labels:
        faulty = [case.name for case in cases if faulty_label(case, options.device)]
        print("labels that do not hold:", ", ".join(faulty) or "none")
        return bool(faulty)

    tallies: dict[str, Counter[str]] = {name: Counter() for name in DEBUGGERS}
    graded: dict[str, list[str]] = {}
    for name in ["whynan"] if options.only_whynan else DEBUGGERS:
        for case in cases:
            outcome, tally = run(case.source, DEBUGGERS[name], options.device), Counter[str]()
            wrong = grade(case, outcome, tally, options.device)
            if wrong and options.device != "cpu" and faulty_label(case, options.device):
                print(f"{case.name}: left out, as it runs otherwise on {options.device}", flush=True)
                tallies[name]["left out"] += 1
                continue
            tallies[name] += tally
            if name != "whynan":
                continue
            graded[case.name] = wrong
            if wrong or options.verbose:
                print(f"{case.name}: {'; '.join(wrong) or 'right'}", flush=True)
                print(outcome.messages if options.verbose else "", end="", flush=True)
    print(f"{'':18}", *COLUMNS, sep="  ")
    for name, tally in tallies.items():
        if tally:
            print(f"{name:18}", *(f"{tally[column]:{len(column)}}" for column in COLUMNS), sep="  ")
    if options.json:
        options.json.write_text(json.dumps(graded, indent=1))
    return any(graded.values())


if __name__ == "__main__":
    sys.exit(main())
