"""The fixed cost of a sweep's further jobs."""

from experiments.speed.harness import Setup, Timing, print_row, read_summary, time_command

TINY = ["model=unet", "model.encoder=null", "model.pretrained=false", "+model.network.width=4", "image_size=32"]


def benchmark_sweep(setup: Setup) -> None:
    """Time all of a job but its epochs: the split, the model, the files, and scoring the test split."""
    costs = []
    for name, seeds in (("sweep_warm", 1), ("sweep_one", 1), ("sweep_six", 6)):
        settings = [
            *TINY,
            "trainer.max_epochs=1",
            f"seed=range({seeds})",
            f"name={name}",
            f"out={setup.output_directory}",
        ]
        timing = time_command("train", "dataset=busi", f"dataset.root={setup.busi}", *settings)
        costs.append(
            timing.seconds
            - sum(read_summary(run)["training_seconds"] for run in setup.output_directory.glob(f"{name}/*/*/seed*"))
        )
    print_row("each further job of a sweep", Timing((costs[2] - costs[1]) / 5))
