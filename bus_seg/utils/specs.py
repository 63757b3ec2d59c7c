"""Specs: plain values in Hydra's `_target_` form. Runs and checkpoints describe objects by specs alone."""

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, is_dataclass
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from bus_seg.core.errors import InputError, get_first_line

type Spec = dict[str, Any]

TRUSTED_TARGETS = re.compile(
    r"bus_seg\.modules\.(SemanticModule|YoloModule|YoloNetwork|SegmentationLoss|Schedule)"
    r"|bus_seg\.networks\.(EnsembleNetwork|ConvEncoder|HieraEncoder|LesionNet|TransformerEncoder)"
    r"|bus_seg\.networks\.(FCN32s|SegNet|UNet|UNet3Plus|smp_network|unet)"
    r"|bus_seg\.abus\.networks\.(CandidateNetwork|TorchvisionDetector|YoloDetector)"
    r"|segmentation_models_pytorch\."
    r"(DeepLabV3|DeepLabV3Plus|DPT|FPN|Linknet|MAnet|PAN|PSPNet|Segformer|Unet|UnetPlusPlus|UPerNet)"
    r"|torch\.optim\.(lr_scheduler\.)?[A-Z]\w*"
)
# Excludes interpolations, paths, URLs and Hydra's special keys.
SAFE_STRING = re.compile(r"[A-Za-z0-9][\w.+-]*|_partial_")
WEIGHT_LOADING_KEYS = re.compile(r"pretrained|checkpoint|encoder_weights")


def instantiate_spec(spec: Any, **arguments: Any) -> Any:
    """Build the object that a spec describes, and raise `InputError` if that fails.

    Args:
        spec: A mapping with `_target_` and keyword arguments, which may be specs themselves.
        **arguments: Additional keyword arguments, which replace those of `spec`.
    """
    targets = list(find_targets(spec))
    for target in targets:
        extend_import_path(target)
    try:
        # `arguments` bypass Hydra, which would parse a class name such as "${x}" as an interpolation.
        remaining = {key: value for key, value in spec.items() if key not in arguments}
        factory = instantiate(remaining, _partial_=True, _convert_="all")
        return factory if spec.get("_partial_") and not arguments else factory(**arguments)
    except InputError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, InstantiationException) and error.__cause__ else error
        if isinstance(cause, InputError):
            raise cause from None
        for target in targets:
            import_target(target)
        if isinstance(cause, ImportError):  # an import inside a constructor
            raise InputError(f"{spec.get('_target_')} cannot be built: {_describe_import_error(cause)}") from error
        raise InputError(
            f"{spec.get('_target_')} cannot be built: {get_first_line(cause)}. Check its settings."
        ) from error


def import_target(target: str) -> Any:
    """Return the callable at a dotted path, which may start with a module in the working directory."""
    extend_import_path(target)
    try:
        # Hydra's own lookup hides the original exception, and reports a missing attribute as a missing module.
        package, *names = target.split(".")
        value = import_module(package)
        for name in names:
            is_submodule = hasattr(value, "__path__") and not hasattr(value, name)
            value = import_module(f"{value.__name__}.{name}") if is_submodule else getattr(value, name)
    except Exception as error:
        raise InputError(f"_target_={target} cannot be imported: {_describe_import_error(error)}") from error
    return value


def extend_import_path(target: str) -> None:
    """Append the working directory to `sys.path` if `target` starts with a module that exists only there."""
    name, directory = target.partition(".")[0], str(Path.cwd())
    if name and name not in sys.modules and not find_spec(name) and PathFinder.find_spec(name, [directory]):
        sys.path.append(directory)


def find_targets(spec: Any) -> Iterator[str]:
    """Yield the `_target_` of `spec` and of each spec nested in it."""
    if isinstance(spec, dict):
        if isinstance(target := spec.get("_target_"), str):
            yield target
        spec = list(spec.values())
    for item in spec if isinstance(spec, list) else ():
        yield from find_targets(item)


def check_trust(spec: Any, source: object) -> None:
    """Raise `InputError` if instantiating a spec could run arbitrary code, or read a file or URL.

    Args:
        spec: A spec from a run, an export or a checkpoint.
        source: Where `spec` was read, for the error message.
    """
    if untrusted := next(_find_untrusted_values(spec), None):
        raise InputError(
            f"{source}: names {untrusted!r}, which is outside the known model libraries and could run any code. "
            "If you trust whoever made it, pass --trust (in Python, trust=True)."
        )


def get_config(value: Any) -> Any:
    """Return the spec that rebuilds an object, or None if it has no trusted spec.

    Args:
        value: A network decorated with `capture_init_args`, a dataclass, or a class or `partial` of torch.optim.
    """
    if hasattr(value, "spec"):
        spec = value.spec
    elif is_dataclass(value) and not isinstance(value, type):
        spec = {"_target_": _get_public_name(type(value)), **asdict(value)}
    elif isinstance(value, type):
        return get_config(partial(value))
    elif isinstance(value, partial) and not value.args:
        spec = {"_target_": _get_public_name(value.func), "_partial_": True, **_to_plain_value(value.keywords)}
    else:
        return None
    return None if any(_find_untrusted_values(spec)) else spec


def capture_init_args[Builder: Callable[..., Any]](builder: Builder) -> Builder:
    """Decorate a network class or factory, so that each network's `spec` rebuilds it without starting weights."""
    function = builder.__init__ if isinstance(builder, type) else builder  # type: ignore[misc]

    @wraps(function)
    def build_and_record(*args: Any, **kwargs: Any) -> Any:
        result, call = function(*args, **kwargs), inspect.signature(function).bind(*args, **kwargs)
        call.apply_defaults()
        arguments = {**call.arguments.pop("options", {}), **call.arguments}
        network = arguments.pop("self", result)
        if "pretrained" in arguments:
            arguments["pretrained"] = False
        if network is result or type(network) is builder:  # a subclass is another network
            network.spec = {"_target_": _get_public_name(builder), **_to_plain_value(arguments)}
        return result

    if not isinstance(builder, type):
        return build_and_record  # type: ignore[return-value]
    builder.__init__ = build_and_record  # type: ignore[misc]
    return builder  # type: ignore[return-value]


def _describe_import_error(error: BaseException) -> str:
    """Return the whole message of `error`, with the innermost source line outside the import machinery."""
    frames = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith((__name__, "importlib"))
    ]
    return f"{type(error).__name__}: {str(error).strip()}{frames[-1] if frames else ''}"


def _get_public_name(builder: Any) -> str:
    """Return the name under the exporting package, which stays valid when a definition moves between files."""
    package = re.sub(r"^(bus_seg\.\w+|torch\.optim(\.lr_scheduler)?).*", r"\1", builder.__module__)
    return f"{package}.{getattr(builder, '__name__', '')}"


def _to_plain_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_plain_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain_value(item) for item in value]
    is_plain = type(value) in (type(None), bool, int, float, str)
    return value if is_plain else getattr(value, "spec", {"_target_": type(value).__name__})


def _find_untrusted_values(spec: Any) -> Iterator[str]:
    if isinstance(spec, str) and not SAFE_STRING.fullmatch(spec):
        yield spec
    elif isinstance(spec, list):
        for item in spec:
            yield from _find_untrusted_values(item)
    elif isinstance(spec, dict):
        for key, value in spec.items():
            if key == "_target_":
                yield from [] if TRUSTED_TARGETS.fullmatch(str(value)) else [str(value)]
            else:
                yield from [key] if value and WEIGHT_LOADING_KEYS.search(key) else _find_untrusted_values([key, value])
