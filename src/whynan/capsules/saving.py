"""Writing a finding's capsule, and adding the step that failed to it. Neither ever raises into the run."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from whynan.capsules import script, tensors
from whynan.capsules.format import MANIFEST, SCRIPT, TENSORS, VERSION, Capsule, manifest, write_folder
from whynan.capsules.slicing import Excerpt
from whynan.results import codec
from whynan.results.files import write_atomically
from whynan.results.finding import Finding
from whynan.torch_internals.workbench import aside

STEP_TENSORS, STEP_INDEX = "step.safetensors", "step.json"
NOT_TRACED = Excerpt(why_no_slice="no op was seen to make the bad value")


def save(finding: Finding, excerpt: Excerpt, directory: str | os.PathLike[str]) -> Finding:
    """The finding with the path of its new capsule, or with a note of why it has none."""
    try:
        folder = aside(lambda: _write(finding, excerpt, Path(directory)))
    except Exception as error:
        return _noted(finding, f"The capsule could not be saved in {directory}: {_reason(error)}.")
    return dataclasses.replace(finding, capsule=str(folder))


def _write(finding: Finding, excerpt: Excerpt, directory: Path) -> Path:
    capsule = Capsule(
        finding=finding,
        torch_version=str(torch.__version__),
        slice=excerpt.slice,
        why_no_slice=excerpt.why_no_slice,
    )
    contents = {MANIFEST: manifest(capsule)}
    if excerpt.slice is not None:
        contents[TENSORS] = tensors.dump(excerpt.tensors)
        contents[SCRIPT] = script.render(capsule, excerpt.slice, list(excerpt.tensors)).encode()
    return write_folder(directory, finding.cause or "unknown", contents)


def add_step(finding: Finding, directory: str | os.PathLike[str], parts: Mapping[str, Any]) -> Finding:
    """Add the state of the failing step to a finding's capsule, which is made in `directory` if it has none.

    `parts` names what to keep, such as "batch", "random" and "weights". Each is any nest of mappings, lists,
    tuples, tensors, arrays, numbers and strings. Of other objects only the type is kept.
    """
    if finding.capsule is None:
        finding = save(finding, NOT_TRACED, directory)
    if finding.capsule is None:
        return finding
    folder = Path(finding.capsule)
    try:
        aside(lambda: _write_step(folder, parts))
    except Exception as error:
        return _noted(finding, f"The failing step could not be added to the capsule: {_reason(error)}.")
    return finding


def _write_step(folder: Path, parts: Mapping[str, Any]) -> None:
    found: dict[str, Tensor] = {}
    index = {name: _describe(part, name, found) for name, part in parts.items()}
    # The index comes last, so it never names a tensor that is not there.
    write_atomically(folder / STEP_TENSORS, tensors.dump(found))
    write_atomically(
        folder / STEP_INDEX, json.dumps({"whynan_capsule": VERSION, **index}, allow_nan=False).encode()
    )


def _describe(value: Any, path: str, found: dict[str, Tensor]) -> Any:
    """JSON data for a value, with its tensors moved to `found`."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype.kind not in "bfc"):
        value = value.tolist() if value.dtype.kind != "i" or not value.ndim else value
    if isinstance(value, Tensor | np.ndarray):
        while path in found:
            path += "_"
        found[path] = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return {"tensor": path, **({"complex": True} if found[path].is_complex() else {})}
    if isinstance(value, Mapping):
        return {str(key): _describe(item, f"{path}.{key}", found) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(item, f"{path}.{index}", found) for index, item in enumerate(value)]
    if value is None or isinstance(value, bool | int | float | str):
        return codec.encode(value)
    return {"not_saved": type(value).__name__}


def _reason(error: Exception) -> str:
    return (error.strerror or str(error)).lower() if isinstance(error, OSError) else repr(error)


def _noted(finding: Finding, note: str) -> Finding:
    return dataclasses.replace(finding, notes=(*finding.notes, note))
