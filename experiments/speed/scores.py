"""Dice, HD95 and surface Dice at full size. Each ground-truth mask is compared with a shifted, eroded copy."""

from typing import Any

from experiments.speed.harness import Setup, Timing, measure_median_seconds, print_row, run_in_subprocess


def run(setup: Setup) -> None:
    """Print the scoring time per image beside MONAI's, after checking that the scores agree."""
    own, peer = (
        run_in_subprocess(_time_scorer, setup, _score_with_bus_seg),
        run_in_subprocess(_time_scorer, setup, _score_with_monai),
    )
    if own.note != peer.note:
        raise SystemExit(f"The mean scores differ: {own.note} and {peer.note}")
    print_row("Dice, HD95 and surface Dice of an image, beside MONAI", own._replace(note=""), peer._replace(note=""))


def _time_scorer(setup: Setup, scorer: Any) -> Timing:
    import cv2
    import numpy as np

    masks = [cv2.imread(path, 0) > 0 for path in sorted(setup.busi.glob("[bm]*/*_mask.png"))[::4]]
    pairs = [(np.roll(mask, (5, -7), (0, 1)) & np.roll(mask, 3, 0), mask) for mask in masks]
    values = []
    seconds = measure_median_seconds(lambda pair: values.append(scorer(*pair)), pairs)
    return Timing(seconds, str(np.mean(values, axis=0).round(3)))


def _score_with_bus_seg(predicted: Any, ground_truth: Any) -> tuple[float, ...]:
    from bus_seg.metrics.overlap import compute_class_dice, compute_confusion_matrix
    from bus_seg.metrics.surface import compute_surface_scores

    return compute_class_dice(
        compute_confusion_matrix(predicted.view("u1"), ground_truth.view("u1"), 1)
    ), *compute_surface_scores(predicted, ground_truth)


def _score_with_monai(predicted: Any, ground_truth: Any) -> tuple[float, ...]:
    import torch

    torch.jit.interface = lambda cls: cls  # torch has dropped it, and MONAI cannot be imported without it
    from monai import metrics

    pair = torch.from_numpy(predicted)[None, None], torch.from_numpy(ground_truth)[None, None]
    hd95 = metrics.compute_hausdorff_distance(*pair, True, percentile=95)
    return metrics.compute_dice(*pair).item(), hd95.item(), metrics.compute_surface_dice(*pair, [2], True).item()
