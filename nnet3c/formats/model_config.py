"""The options that a model directory gives for running its network.

`load` needs these without the decoder, whose other options are in `nnet3c.asr.config`.
"""

import os

from nnet3c import limits
from nnet3c.errors import add_error_context
from nnet3c.formats.kaldi.option_file import OptionFile
from nnet3c.formats.model_directory import ModelDirectory
from nnet3c.formats.text import parse_numbered_lines
from nnet3c.network import Network, StreamingConfig

ACOUSTIC_SCALE_BOUNDS = (1e-6, 1e6)
SUBSAMPLING_FACTOR_BOUNDS = (1, 100)
FRAMES_PER_CHUNK_BOUNDS = (1, limits.MAX_CHUNK_FRAMES.maximum)
DITHER_BOUNDS = (0, 1e4)


def read_streaming_config(
    directory: ModelDirectory, network: Network, **overrides: float | None
) -> tuple[StreamingConfig, list[str]]:
    """Returns the config, and `--name=value` for each option that was inferred from `network`.

    `overrides` that are not None replace the directory's options of the same name.
    """
    options = _read_options(directory).apply_overrides(overrides)
    is_chain = network.transition_model is not None and network.transition_model.is_chain
    factor = options.get_integer(
        "frame-subsampling-factor", 3 if is_chain else 1, *SUBSAMPLING_FACTOR_BOUNDS
    )
    scale = options.get_float("acoustic-scale", 1.0 if is_chain else 0.1, *ACOUSTIC_SCALE_BOUNDS)
    config = StreamingConfig(
        options.get_integer("frames-per-chunk", 24, *FRAMES_PER_CHUNK_BOUNDS),
        factor,
        options.get_integer("extra-left-context-initial", 0, 0, limits.MAX_CONTEXT_FRAMES.maximum),
        acoustic_scale=scale,
        use_priors=len(network.priors) > 0,
    )
    inferred_values = {"frame-subsampling-factor": factor, "acoustic-scale": scale}
    assumed_options = [
        f"--{name}={value:g}" for name, value in inferred_values.items() if name not in options
    ]
    return config, assumed_options


def _read_options(directory: ModelDirectory) -> OptionFile:
    """Returns `directory.options`, with the file frame_subsampling_factor as a fallback."""
    options = directory.options
    if directory.layout == "old-vosk":  # Fixed in Vosk's code.
        return options.apply_overrides({"acoustic-scale": 1, "frame-subsampling-factor": 3})
    path = directory.path / "frame_subsampling_factor"
    if not os.path.isfile(path):
        return options
    with add_error_context(path):
        data = path.read_bytes()
    lines = parse_numbered_lines(data, path)
    entries = [("frame-subsampling-factor", (text, location)) for location, text in lines]
    return OptionFile(options.path, {**dict(entries), **options.entries})
