"""What `whynan run --rerun` becomes once the program has ended: it reruns the script, tracing ever more."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from whynan.capsules.format import write_folder
from whynan.cli import FOUND
from whynan.cli.first_run import HANDOVER, REPORT, Handover
from whynan.overlay import describe_limits
from whynan.reports.paths import short_path
from whynan.reports.printing import print_finding
from whynan.reports.text import say
from whynan.rerunning.plan import RerunFolder, RerunPlan, Sighting
from whynan.rerunning.process import ScriptRun, exiting_on_termination, rerun_script
from whynan.rerunning.recurrence import (
    Original,
    explains,
    needing_a_rerun,
    steps_to_trace_from,
)
from whynan.results import codec, files, report
from whynan.results.finding import Finding, Fix, distinct
from whynan.results.report import Report
from whynan.runner.report_files import ReportFiles
from whynan.runner.tracebacks import die_of_interrupt

WHY_RUNS_DIFFER = (
    "A rerun differs where the program draws from a generator of its own with no seed, depends on the order "
    "of a set (fix PYTHONHASHSEED), the clock or a nondeterministic kernel, or reads a file that the first "
    "run changed, such as a checkpoint that it resumes from."
)


class _Reruns:
    def __init__(self, handover: Handover, original: Original) -> None:
        self._handover, self._original = handover, original
        self._caveats = [
            f"{short_path(file)} has been edited since the first run began, and a rerun has the new text."
            for file in handover.edited
        ]

    def explain(self) -> Sequence[Finding]:
        """Return what is to replace the first finding: its explanation, or itself with why there is none."""
        handover, original = self._handover, self._original
        say(f"no line is blamed yet, so {handover.script} will be run again, with its output hidden.")
        for sentence in describe_limits(), *self._caveats:
            say(sentence)
        starts = steps_to_trace_from(original.step, original.first_step)
        untried = (each for each in starts if handover.traced_from is None or each < handover.traced_from)
        for count, start in enumerate(untried, 1):
            say(f"rerun {count}: tracing from step {start:,}")
            if findings := self._try(start):
                return findings
        return self._give_up("even a trace of the whole program shows no line that made the value.", None)

    def _try(self, start: int) -> Sequence[Finding] | None:
        """Return the outcome, or None if tracing must begin sooner."""
        original = self._original
        plan = RerunPlan(
            arguments=("--trace-from", str(start), *self._handover.arguments),
            last_step=original.step + 1,
            random=self._handover.random,
            saves_capsules=self._handover.capsule is not None,
        )
        with rerun_script(plan, is_enough=self._is_enough) as run:
            parting = original.parts_from(run.report)
            sighting = original.among(run.folder.sightings(), is_same_course=parting is None)
            if sighting and explains(sighting, traced_from=start):
                return self._present(sighting, self._how_it_was_found(start, sighting, parting))
            if sighting:
                say("  it fails again, but no traced op makes the value")
                return None
            if start and original.only_escapes and parting is None and self._ran_far_enough(run):
                say("  no traced op makes the value")
                return None
            advice = Fix("Run it without --watch. That traces every step, so the failure need not recur.")
            return self._give_up(self._how_it_differed(run, parting), advice)

    def _present(self, sighting: Sighting, notes: Sequence[str]) -> list[Finding]:
        findings = [
            self._with_capsule(replace(each, notes=(*each.notes, *notes))) for each in sighting.findings
        ]
        print_finding(*findings)
        return findings

    def _is_enough(self, folder: RerunFolder) -> bool:
        """The rerun ends itself after the failing step, unless the program catches that exit."""
        is_past = (folder.step() or 0) > self._original.step + 2
        return is_past or any(map(self._original.is_repeated_by, folder.sightings()))

    def _ran_far_enough(self, run: ScriptRun) -> bool:
        """Return whether the rerun reached the failing step, and met nothing that the first run did not."""
        first, again = self._original.report, run.report
        if again is None or self._has_skipped_the_step(run) or run.steps < (self._original.finding.step or 0):
            return False
        known = {finding.key for finding in first.findings}
        return run.status == 0 or (run.status == FOUND and all(each.key in known for each in again.findings))

    def _has_skipped_the_step(self, run: ScriptRun) -> bool:
        """Return whether the rerun's first step was past the failing one. It then ends at once."""
        history = run.report and run.report.history
        return bool(history and not history.series and history.steps > self._original.step)

    def _how_it_was_found(self, start: int, sighting: Sighting, parting: int | None) -> list[str]:
        original, seen = self._original, self._original.finding.symptom
        found = f"--rerun found this by running the script again, traced from step {start:,}."
        if original.is_repeated_by(sighting) or seen is None:
            notes = [f"{found} It failed at step {original.step:,}, in the same way as the first run."]
        else:
            notes = [f"{found} The first run saw only that {seen.text}, at step {original.step:,}."]
        if parting is not None:
            notes.append(f"The rerun was no exact copy: its loss differs from step {parting:,} on.")
        if start and sighting.findings[0].cause == "bad-input":
            notes.append(f"If torch computed the value before step {start:,}, --trace-from 0 shows where.")
        return [*notes, *self._caveats]

    def _how_it_differed(self, run: ScriptRun, parting: int | None) -> str:
        known = {each.key for each in self._original.report.findings if each is not self._original.finding}
        others = [each for each in run.folder.sightings() if each.findings[0].key not in known]
        if others and (symptom := others[-1].findings[0].symptom):
            instead = f"At step {others[-1].step:,} {symptom.text}, which may be another fault."
        elif run.status > 0 and run.status != FOUND:
            instead = f"It ended with status {run.status}: {run.last_error.rstrip('.')}."
        elif run.report is None and (run.folder.step() or 0) <= self._original.step:
            instead = f"It ended early, with status {run.status}."
        elif self._has_skipped_the_step(run):
            instead = f"It resumed at step {run.steps:,}."
        elif run.report and run.steps < (self._original.finding.step or 0):
            instead = f"It ended after {run.steps:,} steps."
        else:
            instead = "It met no NaN or Inf there."
        course = (
            "" if parting is None else f" Its loss differs from the first run's from step {parting:,} on."
        )
        return (
            f"the rerun did NOT fail at step {self._original.step:,} as the first run did, so it explains "
            f"nothing. {instead}{course} {WHY_RUNS_DIFFER}"
        )

    def _give_up(self, why: str, fix: Fix | None) -> Sequence[Finding]:
        say(why)
        return [replace(self._original.finding, fix=fix).noted(f"--rerun: {why}")]

    def _with_capsule(self, finding: Finding) -> Finding:
        """Copy a finding's capsule out of the scratch folder."""
        if finding.capsule is None or (directory := self._handover.capsule) is None:
            return finding
        try:
            contents = {file.name: file.read_bytes() for file in Path(finding.capsule).iterdir()}
            return replace(
                finding, capsule=str(write_folder(Path(directory), finding.cause or "unknown", contents))
            )
        except OSError as error:
            note = f"The capsule could not be saved in {directory}: {files.reason_for(error)}."
            return replace(finding, capsule=None).noted(note)


def _take_over(folder: Path) -> tuple[Handover, Report]:
    try:
        handover = codec.decode(Handover, files.read_json(folder / HANDOVER, 1 << 24), "handover")
        return handover, report.load(folder / REPORT)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def run(folder: Path) -> int:
    try:
        handover, whole = _take_over(folder)
    except codec.FormatError as error:
        say(f"cannot run the script again: {error}")
        return FOUND
    try:
        if finding := needing_a_rerun(whole.findings, has_stopped=handover.has_stopped):
            with exiting_on_termination():
                outcome = _Reruns(handover, Original(finding, whole)).explain()
            findings = (new for old in whole.findings for new in (outcome if old is finding else [old]))
            whole = replace(whole, findings=tuple(distinct(findings)))
    except OSError as error:
        say(f"cannot run the script again: {error}")
    except KeyboardInterrupt:
        say("interrupted. The first finding stands.")
        die_of_interrupt()
    finally:
        ReportFiles(*(Path(path) if path else None for path in (handover.json, handover.html))).write(whole)
    return FOUND


if __name__ == "__main__":
    sys.exit(run(Path(sys.argv[1])))
