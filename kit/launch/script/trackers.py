"""Keeps a check of a script out of its owner's experiment trackers."""

from __future__ import annotations

from pathlib import Path

NOTICE = "Experiment trackers were set offline: W&B, MLflow, Comet, Neptune, ClearML and SwanLab."


def offline(folder: Path) -> dict[str, str]:
    """Variables. What the trackers keep goes to `folder`, where they allow that."""
    return {
        "WANDB_MODE": "offline",
        "WANDB_DIR": str(folder),
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder / 'mlflow.db'}",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "COMET_MODE": "offline",
        "COMET_START_ONLINE": "0",
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "offline",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
    }
