"""Copied onto PYTHONPATH, where Python runs it at start-up, before any code of the program's."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    # Debian and conda have a sitecustomize of their own, which this one hides.
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    try:
        if spec and spec.loader:
            sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
    finally:
        if importlib.util.find_spec("whynan"):  # The program may start a Python that lacks whynan.
            importlib.import_module("whynan.overlay").enter()


if __name__ == "sitecustomize":
    _start()
