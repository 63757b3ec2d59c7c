"""Train, compare and apply breast ultrasound lesion models."""

from typing import TYPE_CHECKING

from bus_seg.utils.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from bus_seg.core.errors import InputError as InputError
    from bus_seg.core.prediction import Prediction as Prediction
    from bus_seg.datasets.layouts import load_dataset as load_dataset
    from bus_seg.inference.predictor import Predictor as Predictor
    from bus_seg.report.results import load_results as load_results
    from bus_seg.training.recipe import Recipe as Recipe
    from bus_seg.training.recipe import create_model as create_model
    from bus_seg.training.saving import save_run as save_run

__getattr__ = make_lazy_getattr(
    __name__,
    InputError="core.errors",
    Prediction="core.prediction",
    load_dataset="datasets.layouts",
    Predictor="inference.predictor",
    load_results="report.results",
    Recipe="training.recipe",
    create_model="training.recipe",
    save_run="training.saving",
)
