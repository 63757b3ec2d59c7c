import json
import shutil

from tests.support import read_csv, read_summary


def copy_run(run, target, dice=None, typed=None, facts=None, **changes):
    """Copy a run's results with other summary fields, settings and (simulated) Dice scores.

    `dice` maps the number of lesion images to their scores. `typed` holds swept overrides, and `facts` maps dataset
    keys to fields of `summary["datasets"]`.
    """
    shutil.copytree(run, target, ignore=shutil.ignore_patterns("*.safetensors", "*.npz"))
    summary = read_summary(run)
    summary["settings"] |= changes.pop("settings", {})
    if typed:
        summary |= {"overrides": summary["overrides"] | typed, "swept": sorted(typed)}
    for key, fields in (facts or {}).items():
        summary["datasets"][key] |= fields
    (target / "summary.json").write_text(json.dumps(summary | changes))
    if dice is not None:
        cases = read_csv(run / "cases.csv")
        cases.loc[cases["dice"].notna(), "dice"] = dice(cases["dice"].count())
        cases.to_csv(target / "cases.csv", index=False)
    return target


def get_split_settings(run, **changes):
    return {"split": read_summary(run)["settings"]["split"] | changes}


def remove_summary_fields(directory, *names):
    """Make a result look like one of an earlier format, which lacks these fields at any level."""
    summary = read_summary(directory)
    for record in (summary, *summary["datasets"].values()):
        for name in names:
            record.pop(name, None)
    (directory / "summary.json").write_text(json.dumps(summary))
