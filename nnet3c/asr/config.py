"""The table of decoder options. Model files, keywords and command-line flags all fill it.

To add an option, add a field to `DecoderConfig`. `--help` imports this module, so it must not
import Numba.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

from nnet3c.decoder.endpoint import DEFAULT_RULES, EndpointRule
from nnet3c.errors import Error, format_value
from nnet3c.formats import model_config
from nnet3c.formats.kaldi.option_file import OptionFile
from nnet3c.formats.kaldi.option_values import MAX_INTEGER
from nnet3c.formats.model_directory import ModelDirectory
from nnet3c.network.network import require_name

type Scope = Literal["model", "stream"]

_EXECUTION_KEYWORDS = ("backend", "precision", "threads")
_ENDPOINT_EXAMPLE = "Pass names such as rule2.min-trailing-silence, with their values."


@dataclass(frozen=True, slots=True)
class Option:
    """The type, range, default and help of one decoder option."""

    value_type: type
    """bool, int, float, list (of phone ids) or dict (of `ENDPOINT_OPTIONS`)."""
    default: Any
    """None if the network or the feature config determines it."""
    help: str = ""
    bounds: tuple[Any, Any] = (-math.inf, math.inf)
    """The inclusive minimum and maximum of a number."""
    scope: Scope = "stream"
    """Options of the model are fixed at load time. Those of a stream can differ between streams."""
    file_key: str | None = None
    """The name in model.conf or online.conf."""
    vosk_default: Any = None
    """The value that is fixed in Vosk's code, if that differs from `default`."""
    is_keyword: bool = True
    """False if only the model's file can set the option."""

    def read_value(self, options: OptionFile, key: str) -> Any:
        """Returns the value of `key`, which must be in `options`. An error gives its line."""
        if self.value_type is bool:
            return options.get_boolean(key, False)
        if self.value_type is list:
            return options.get_integers(key)
        if self.value_type is int:
            return options.get_integer(key, 0, *self.bounds)
        return options.get_float(key, 0, *self.bounds)

    def parse_value(self, value: object, display_name: str) -> Any:
        """Returns a caller's `value` as `value_type`. An error calls the option `display_name`."""
        try:
            return self.read_value(OptionFile().apply_overrides({"value": value}), "value")
        except Error:
            text = format_value(value) if isinstance(value, str) else str(value)[:60]
            raise Error(f"{display_name} is {text}; expected {self._format_domain()}.") from None

    def _format_domain(self) -> str:
        if self.value_type is bool:
            return "true or false"
        if self.value_type is list:
            return "phone ids separated by colons, such as 1:2:3"
        noun = "an integer" if self.value_type is int else "a number"
        minimum, maximum = self.bounds
        return f"{noun} from {minimum:,.10g} to {maximum:,.10g}" if maximum < math.inf else noun


def _declare_option(option: Option) -> Any:
    return field(default_factory=lambda: option.default, metadata={"option": option})


def _format_rule_key(rule_number: int, field_name: str) -> str:
    return f"rule{rule_number}.{field_name.replace('_', '-')}"


ENDPOINT_OPTIONS = {"silence-phones": Option(list, None)} | {
    _format_rule_key(number, name): Option(type(default), default)
    for number, rule in enumerate(DEFAULT_RULES, 1)
    for name, default in rule._asdict().items()
}
"""The keys of `DecoderConfig.endpoint`. A model's file has them with the prefix `endpoint.`."""


@dataclass(frozen=True, slots=True)
class DecoderConfig:
    """The resolved options. A caller's value overrides the model's, which overrides the default."""

    beam: float = _declare_option(
        Option(float, 13.0, "The search's pruning beam.", (1e-3, 1e6), file_key="beam")
    )
    lattice_beam: float = _declare_option(
        Option(float, 6.0, "The lattice's pruning beam.", (0, 1e6), file_key="lattice-beam")
    )
    max_active: int = _declare_option(
        Option(int, 7000, "Maximum tokens per frame.", (1, MAX_INTEGER), file_key="max-active")
    )
    min_active: int = _declare_option(
        Option(int, 200, "Minimum tokens per frame.", (0, MAX_INTEGER), file_key="min-active")
    )
    beam_delta: float = _declare_option(
        Option(
            float,
            0.5,
            "Added to the beam that max-active or min-active implies.",
            (1e-3, 1e6),
            file_key="beam-delta",
            is_keyword=False,
        )
    )
    acoustic_scale: float | None = _declare_option(
        Option(
            float,
            None,
            "Multiplies the network's scores.",
            model_config.ACOUSTIC_SCALE_BOUNDS,
            scope="model",
            file_key="acoustic-scale",
        )
    )
    frame_subsampling_factor: int | None = _declare_option(
        Option(
            int,
            None,
            "Input frames per output row; 3 for chain models.",
            model_config.SUBSAMPLING_FACTOR_BOUNDS,
            scope="model",
            file_key="frame-subsampling-factor",
        )
    )
    frames_per_chunk: int | None = _declare_option(
        Option(
            int,
            None,
            "Input frames per chunk. Fewer reduce latency and use more CPU time.",
            model_config.FRAMES_PER_CHUNK_BOUNDS,
            scope="model",
            file_key="frames-per-chunk",
        )
    )
    dither: float | None = _declare_option(
        Option(
            float,
            None,
            "Standard deviation of the added noise, on the 16-bit scale.",
            model_config.DITHER_BOUNDS,
            scope="model",
        )
    )
    lm_scale: float = _declare_option(
        Option(float, 1.0, "Multiplies the lattice's graph costs.", (0, 1e3), vosk_default=0.9)
    )
    silence_weight: float = _declare_option(
        Option(
            float,
            1.0,
            "The weight of silence frames in the i-vector.",
            (0, 1),
            file_key="ivector-silence-weighting.silence-weight",
            vosk_default=0.001,
        )
    )
    ivector_silence_phones: Sequence[int] | None = _declare_option(
        Option(
            list,
            None,
            "The phones that silence-weight applies to, if not those of the endpoint rules.",
            file_key="ivector-silence-weighting.silence-phones",
            is_keyword=False,
        )
    )
    endpointing: bool = _declare_option(
        Option(bool, True, "End utterances at pauses.", file_key="do-endpointing")
    )
    endpoint: Mapping[str, Any] = _declare_option(
        Option(dict, {}, "An endpoint option, such as rule2.min-trailing-silence=0.8.")
    )
    mbr: bool = _declare_option(
        Option(bool, True, "Output the words of minimum Bayes risk instead of the best path.")
    )
    alternatives: int = _declare_option(
        Option(int, 0, "The number of n-best texts to add to jsonl.", (0, 1000))
    )
    phones: bool = _declare_option(Option(bool, False, "Add the phones and their times to jsonl."))
    lattices: bool = _declare_option(Option(bool, False, "Keep the lattice of each utterance."))

    @classmethod
    def from_model(cls, directory: ModelDirectory, settings: Mapping[str, Any]) -> Self:
        """`settings` is a result of `validate_settings`."""
        values = {}
        for name, option in OPTIONS.items():
            if name in settings:
                continue
            if option.file_key and option.file_key in directory.options:
                values[name] = option.read_value(directory.options, option.file_key)
            elif directory.layout != "kaldi" and option.vosk_default is not None:
                values[name] = option.vosk_default
        values["endpoint"] = {
            key: option.read_value(directory.options, f"endpoint.{key}")
            for key, option in ENDPOINT_OPTIONS.items()
            if f"endpoint.{key}" in directory.options
        }
        if directory.layout == "old-vosk":
            values["endpoint"]["silence-phones"] = list(range(1, 11))  # Fixed in Vosk's code.
        return cls(**values).apply_settings(settings)

    def apply_settings(self, settings: Mapping[str, Any]) -> Self:
        """Returns a copy with `settings`, from `validate_settings`. `endpoint` is merged by key."""
        endpoint = {**self.endpoint, **settings.get("endpoint", {})}
        return replace(self, **{**settings, "endpoint": endpoint})

    def create_endpoint_rules(self) -> list[EndpointRule]:
        """Returns the five rules, or none if `endpointing` is off."""
        if not self.endpointing:
            return []
        values = {key: option.default for key, option in ENDPOINT_OPTIONS.items()}
        values.update(self.endpoint)
        return [
            EndpointRule(*(values[_format_rule_key(number, name)] for name in EndpointRule._fields))
            for number in range(1, len(DEFAULT_RULES) + 1)
        ]


OPTIONS: dict[str, Option] = {
    config_field.name: config_field.metadata["option"] for config_field in fields(DecoderConfig)
}
KEYWORD_OPTIONS = {name: option for name, option in OPTIONS.items() if option.is_keyword}


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def validate_settings(
    settings: Mapping[str, object], scope: Scope = "model", *, as_flags: bool = False
) -> dict[str, Any]:
    """Returns the `settings` that are not None, each converted to its option's type.

    With `scope="stream"`, options of the model are refused. Errors name an option as a Python
    keyword or, with `as_flags`, as a command-line flag.
    """
    values = {}
    for name, value in settings.items():
        if scope == "stream" and name in _EXECUTION_KEYWORDS:
            raise _create_scope_error(f"`{name}`")
        require_name(name, KEYWORD_OPTIONS, "setting")
        if value is None:
            continue
        option = KEYWORD_OPTIONS[name]
        display_name = format_flag(name) if as_flags else f"`{name}`"
        if scope == "stream" and option.scope == "model":
            raise _create_scope_error(display_name)
        if option.value_type is dict:
            values[name] = _validate_endpoint(value, display_name)
        else:
            values[name] = option.parse_value(value, display_name)
    return values


def _create_scope_error(display_name: str) -> Error:
    cause = f"{display_name} is an option of the model; expected an option of a stream."
    return Error(cause, "Pass it to Recognizer.")


def _validate_endpoint(endpoint: object, display_name: str) -> dict[str, Any]:
    if not isinstance(endpoint, Mapping):
        cause = f"{display_name} has type {type(endpoint).__name__}; expected a dictionary."
        raise Error(cause, _ENDPOINT_EXAMPLE)
    values = {}
    for name, value in endpoint.items():
        key = str(name).replace("_", "-")
        require_name(key, ENDPOINT_OPTIONS, "endpoint option", _ENDPOINT_EXAMPLE)
        if value is not None:
            values[key] = ENDPOINT_OPTIONS[key].parse_value(value, f"{display_name} {name}")
    return values


def list_assumed_beams(directory: ModelDirectory, settings: Mapping[str, Any]) -> list[str]:
    """Returns `--name=default` for each pruning option that neither argument sets."""
    if directory.layout == "old-vosk":  # Vosk's code fixes them, at the defaults.
        return []
    return [
        f"{format_flag(name)}={OPTIONS[name].default:g}"
        for name in ("beam", "lattice_beam", "max_active")
        if name not in settings and str(OPTIONS[name].file_key) not in directory.options
    ]
