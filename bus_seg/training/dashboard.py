"""A W&B workspace for the values that the trackers log."""

from typing import Any

from bus_seg.core.errors import InputError
from bus_seg.datasets.layouts import PUBLISHED

SHARED_METRICS = ("dice", "iou", "mean_iou", "weighted_iou")
SCORES = ("val_dice", *(f"test/{name}" for name in (*SHARED_METRICS, "map50", "normal_fp_rate", "hd95_mm", "hd95_px")))
CURVES = ("train/loss", "train/lr", "val/loss", *(f"val/{name}" for name in SHARED_METRICS))
COSTS = ("latency_ms", "training_seconds", "parameters")
ABUS_SCORES = tuple(
    f"{subset}/{name}" for subset in ("val", "test", "external") for name in ("sensitivity", "mean_sensitivity")
)
ABUS_STAGES = ("detector", "transformer", "classifier")
ABUS_CURVES = ("train/loss", "train/lr", "val/ap")
# `recipe` separates runs of one variant that differ in a setting that was not swept.
GROUP_KEYS = ("dataset", "variant", "recipe")


def build_workspace(entity: str, project: str) -> Any:
    """Return a workspace that averages the seeds and folds of each variant. Only its `save` method contacts W&B.

    Args:
        entity: W&B user or team.
        project: W&B project.
    """
    try:
        from wandb_workspaces import workspaces
        from wandb_workspaces.reports import v2 as reports
    except ImportError:
        raise InputError('The dashboard needs the extra "dashboard": pip install ".[dashboard]"') from None
    sections: dict[str, list[Any]] = {
        "Scores": [reports.BarPlot(title=name, metrics=[name]) for name in SCORES],
        "External datasets": [reports.BarPlot(title=name, metrics=[f"external/{name}/dice"]) for name in PUBLISHED],
        "Training": [reports.LinePlot(title=name, x="epoch", y=[name]) for name in CURVES],
        "Cost": [reports.ScatterPlot(title=name, x=name, y="test/dice") for name in COSTS],
        "ABUS scores": [reports.BarPlot(title=name, metrics=[name]) for name in ABUS_SCORES],
        "ABUS training": [
            reports.LinePlot(title=f"{stage} {name}", x=f"{stage}-epoch", y=[f"{stage}-{name}"])
            for stage in ABUS_STAGES
            for name in ABUS_CURVES
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="bus_seg",
        sections=[workspaces.Section(name=name, panels=panels, is_open=True) for name, panels in sections.items()],
        runset_settings=workspaces.RunsetSettings(groupby=[workspaces.Config(key) for key in GROUP_KEYS]),
    )
