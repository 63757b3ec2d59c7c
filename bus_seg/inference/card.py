"""The model card, model.json, which holds everything that prediction needs apart from the weights."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bus_seg.core.errors import InputError
from bus_seg.decoding.decoder import Decoder
from bus_seg.storage.digests import compute_digest, drop_none_values
from bus_seg.storage.files import format_json, recover_transaction, write_text
from bus_seg.storage.run_directory import FORMAT_VERSION, read_versioned_json
from bus_seg.transforms.preprocess import Preprocess

# The keys under which model.json and summary.json store these fields of `Decoder`.
THRESHOLD_KEYS = {"score_threshold": "confidence", "malignancy_threshold": "malignant_from"}


@dataclass(frozen=True)
class ModelCard:
    """Describes a trained 2D model.

    Args:
        classes: Class names, in the order of their numbers from 1.
        preprocess: Transform from an image to the network input.
        decoder: Transform from the network outputs to a prediction.
        module: Spec of the module, in Hydra's `_target_` form.
        origin: Provenance for reports: model, dataset, seed and settings.
        export: Precision, runtimes and validation results of an export, or None for a run.
    """

    classes: tuple[str, ...]
    preprocess: Preprocess
    decoder: Decoder
    module: dict[str, Any]
    origin: dict[str, Any]
    export: dict[str, Any] | None = None

    @property
    def mask_values(self) -> dict[int, str]:
        """The class name of each pixel value of the training masks, if `dataset.values` was set."""
        return {int(value): name for value, name in self.origin.get("values", {}).items()}

    @property
    def has_malignancy(self) -> bool:
        """Whether a run's predictions have a malignancy, from its classes or from a head of its network."""
        return bool(self.decoder.malignant_class or self.module.get("diagnoses"))

    @property
    def has_sparse_head(self) -> bool:
        """Whether a run is a YOLO network that `run_sparse_head` can evaluate, which YOLO26 is not."""
        network = self.module.get("network") or {}
        targets = self.module.get("_target_"), network.get("_target_")
        is_yolo = targets == ("bus_seg.modules.YoloModule", "bus_seg.modules.YoloNetwork")
        return is_yolo and not str(network.get("variant")).startswith("yolo26")

    @property
    def recipe_digest(self) -> str:
        """A digest that is equal for models that differ only in seed or fold."""
        training_data = [self.origin.get(key) for key in ("trained_on", "fingerprint")]
        settings = drop_none_values(self.origin.get("settings", {}))
        return compute_digest([self.classes, asdict(self.preprocess), self.decoder.kind, training_data, settings])

    @property
    def thresholds(self) -> dict[str, float]:
        """The decoder's thresholds under their keys in summary.json."""
        return {key: getattr(self.decoder, name) for name, key in THRESHOLD_KEYS.items()}

    def to_json(self) -> str:
        """Return the content of model.json."""
        decoder = {THRESHOLD_KEYS.get(name, name): value for name, value in asdict(self.decoder).items()}
        return format_json({"format_version": FORMAT_VERSION, **asdict(self), "decoder": decoder})

    def write(self, path: Path) -> None:
        """Write the card to `path` atomically."""
        write_text(path, self.to_json())

    @classmethod
    def read(cls, path: Path) -> ModelCard:
        """Read the model.json at `path`, in any released format."""
        card, field_names = read_card(path), {key: name for name, key in THRESHOLD_KEYS.items()}
        try:
            preprocess = Preprocess(**card["preprocess"])
            decoder = Decoder(**{field_names.get(key, key): value for key, value in card["decoder"].items()})
            return cls(tuple(card["classes"]), preprocess, decoder, card["module"], card["origin"], card.get("export"))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{path}: is corrupt ({error!r}). Copy the directory again.") from error


def read_card(path: Path, volumes: bool = False) -> dict[str, Any]:
    """Return the content of a model.json.

    Args:
        path: Path of the file.
        volumes: Whether the caller expects a model for 3D volumes instead of 2D images.
    """
    recover_transaction(path.parent)
    if not path.is_file():
        raise InputError(
            f"{path.parent}: holds no trained model. Give a run directory (its name starts with `seed`) or a "
            "directory of runs; if the run is unfinished, repeat its train command."
        )
    card = read_versioned_json(path)
    if ("stages" in card) != volumes:
        remedy = "2D images. Use `bus-seg predict`" if volumes else "3D volumes. Use `bus-seg detect`"
        raise InputError(f"{path.parent}: is a model for {remedy}.")
    return card
