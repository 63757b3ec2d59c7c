"""Prints how soon the recommended models reach each other entry's best validation Dice: race.py OUT"""

import json
import sys
from pathlib import Path

import pandas as pd

RECOMMENDED = ("accurate", "fast")


def read_validation_curves(out: Path) -> dict[str, pd.Series]:
    """Return each model's validation Dice, indexed by seconds of training."""
    histories = {path.parents[2].name: pd.read_csv(path) for path in out.glob("leaderboard/*/busi/seed0/history.csv")}
    return {model: rows["val_dice"].set_axis(rows["seconds"].cumsum()) for model, rows in sorted(histories.items())}


def format_time_to_dice(curve: pd.Series, dice: float, seconds: float) -> str:
    """Format the time at which `curve` reaches `dice`, and its speed-up over `seconds`."""
    times = curve.index[curve >= dice]
    return f"{times[0] / 60:.1f} min, {seconds / times[0]:.1f}x" if len(times) else "never"


def main(out: Path) -> None:
    """Print the table for the runs in `out`."""
    others = read_validation_curves(out)
    recommended = {model: others.pop(model) for model in RECOMMENDED if model in others}
    peers = [{"name": model, "dice": curve.max(), "seconds": curve.idxmax()} for model, curve in others.items()]
    peers += [json.loads(path.read_text()) for path in sorted(out.glob("leaderboard_work/*/best.json"))]
    rows = [
        ["Entry", "Best validation Dice", "Reached after", *recommended],
        ["---", *["--:"] * (2 + len(recommended))],
    ]
    for peer in peers:
        times = [format_time_to_dice(curve, peer["dice"], peer["seconds"]) for curve in recommended.values()]
        rows.append([peer["name"], f"{peer['dice']:.3f}", f"{peer['seconds'] / 60:.1f} min", *times])
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
