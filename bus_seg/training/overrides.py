"""Quoting and expansion of the `key=value` arguments of `bus-seg train`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hydra.core.override_parser.types import IntervalSweep, Override, Quote, QuotedString

from bus_seg.core.errors import InputError

# Hydra's grammar rejects many real paths, and would parse a comma as a sweep or 2024_01 as a number.
PATH_KEY = re.compile(r"\+*(data_dir|out|dataset\.root|split\.file|model\.\w*pretrained|init|teacher)")
NAME_KEY = re.compile(r"\+*(name|dataset\.name|dataset\.masks)")
LIST_KEY = re.compile(r"\+*(external|combine|classes|keep_columns|dataset\.lesions)")
QUOTED_VALUE = re.compile(r"'.*'|\".*\"")
QUOTED_STRING = re.compile(r"""(['"])((?:\\.|(?!\1).)*)\1""")
LIST_ITEM = re.compile(r"""\s*('[^']*'|"[^"]*"|[^,]+)""")
NON_PATH_VALUE = re.compile(r"null|(true|false)(,(true|false))?|'.*'|\".*\"", re.IGNORECASE)
BUNDLED_MODEL_OVERRIDES = ("init=pretrained", "teacher=pretrained")  # a name, unlike ./pretrained
CHOICE_CALL = re.compile(r"^choice\((.*)\)$")


def parse_arguments(arguments: Sequence[str]) -> tuple[list[str], Path | None]:
    """Return the overrides in `arguments`, with paths and names quoted for Hydra, and the `--config-dir` if any."""
    overrides, config_directories = [], []
    remaining = iter(arguments)
    for argument in remaining:
        key, _, value = argument.partition("=")
        if key in ("--config-dir", "-cd"):
            config_directories.append(Path(value or next(remaining, "")).expanduser().absolute())
        elif argument in BUNDLED_MODEL_OVERRIDES:
            overrides.append(argument)
        elif value and PATH_KEY.fullmatch(key) and not NON_PATH_VALUE.fullmatch(value):
            overrides.append(f"{key}={quote_value(str(Path(value).expanduser().absolute()))}")
        elif value and NAME_KEY.fullmatch(key) and not QUOTED_VALUE.fullmatch(value):
            overrides.append(f"{key}={quote_value(value)}")
        elif value and LIST_KEY.fullmatch(key) and value != "null":
            overrides.append(f"{key}={_quote_lists(value)}")
        elif argument not in ("-m", "--multirun"):
            overrides.append(re.sub(r"^\+(?=\w+\.)", "++", argument))  # only some swept models may have the key
    if len(config_directories) > 1 or not all(directory.is_dir() for directory in config_directories):
        raise InputError(f"--config-dir must be one existing directory, got {list(map(str, config_directories))}.")
    return overrides, config_directories[0] if config_directories else None


def quote_value(text: str) -> str:
    """Return `text` as a quoted Hydra string that contains no interpolation."""
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def split_override(override: str) -> tuple[str, str]:
    """Return the key of `override` without a `+` prefix, and its value without quotes."""
    key, _, value = override.partition("=")
    return key.lstrip("+"), QUOTED_STRING.sub(lambda match: re.sub(r"\\(['\"$])", r"\1", match[2]), value)


def expand_override(override: Override) -> list[str]:
    """Return one override for each value of a sweep, spelled as typed. An interval gives its two bounds."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if isinstance(interval := override.value(), IntervalSweep):
        values = [str(interval.start), str(interval.end)]
    else:
        values = list(override.sweep_string_iterator())
        # Hydra's own strings are normalised: 1e-3 becomes 0.001.
        typed_values = CHOICE_CALL.sub(r"\1", override.get_value_string().strip()).split(",")
        if len(typed_values) == len(values) and not any("(" in value for value in typed_values):
            values = [value.strip() for value in typed_values]
    return [f"{override.get_key_element()}={value}" for value in values]


def generate_covering_overrides(choices: Mapping[str, Sequence[str]]) -> Iterator[list[str]]:
    """Yield the overrides of the fewest jobs that use every swept value once, except seeds after the second.

    Args:
        choices: For each key, the result of `expand_override`.
    """
    columns = [overrides[:2] if key == "seed" else overrides for key, overrides in choices.items()]
    for index in range(max(map(len, columns), default=1)):
        yield [overrides[index % len(overrides)] for overrides in columns]


def _quote_lists(text: str) -> str:
    """Quote the items of `[a,b]`. Several lists, or bare names, with commas between them are a sweep of lists."""
    is_bracketed = text.startswith("[") and text.endswith("]")
    quoted_lists = []
    for list_text in re.split(r"\]\s*,\s*\[", text[1:-1]) if is_bracketed else LIST_ITEM.findall(text):
        items = filter(None, map(str.strip, LIST_ITEM.findall(list_text)))
        quoted_lists.append(",".join(item if QUOTED_VALUE.fullmatch(item) else quote_value(item) for item in items))
    return ",".join(f"[{items}]" for items in quoted_lists)
