"""Running a script or a module as `python` would. Nothing here imports torch."""

from whynan.runner.program import Program, ProgramError, prepare, run_program
from whynan.runner.tracebacks import exit_status

__all__ = ["Program", "ProgramError", "exit_status", "prepare", "run_program"]
