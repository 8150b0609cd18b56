"""Turning experiment trackers off by their own environment variables."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

SWITCHES = {
    "WANDB_MODE": "disabled",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    # DVCLive would otherwise commit an experiment to the user's git repository.
    "DVCLIVE_TEST": "1",
    "DVC_STUDIO_OFFLINE": "true",
}
TRACKIO_SERVERS = (
    "TRACKIO_SPACE_ID",
    "TRACKIO_SERVER_URL",
    "TRACKIO_DATASET_ID",
    "TRACKIO_BUCKET_ID",
    "TRACKIO_WEBHOOK_URL",
)
"""Trackio has no switch. Without these it logs to local files, which the overlay contains."""
MLFLOW_SERVER_STATE = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_REGISTRY_URI")
"""These name what a local store lacks, or another server."""


def without_trackers(environment: Mapping[str, str], temp: Path) -> dict[str, str]:
    """Return a copy of an environment in which trackers send nothing. `temp` is for what they still write."""
    result = {name: value for name, value in environment.items() if name not in TRACKIO_SERVERS} | SWITCHES
    # MLflow has no switch either, so a server is replaced by a folder.
    if _is_mlflow_server(result.get("MLFLOW_TRACKING_URI", "")):
        result = {name: value for name, value in result.items() if name not in MLFLOW_SERVER_STATE}
        result |= {"MLFLOW_TRACKING_URI": (temp / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    return result


def _is_mlflow_server(uri: str) -> bool:
    return uri.startswith("databricks") or (":" in uri and not uri.startswith(("file:", "sqlite:")))
