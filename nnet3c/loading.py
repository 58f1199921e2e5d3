"""Loads and saves networks."""

import logging
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from nnet3c.atomic_file import write_atomically
from nnet3c.compiler import get_context
from nnet3c.errors import Error, RandomWeightsWarning, add_error_context, format_value
from nnet3c.formats.kaldi.config import read_configs
from nnet3c.formats.kaldi.model import is_model, read_model, write_model
from nnet3c.formats.kaldi.specifiers import list_referenced_paths
from nnet3c.formats.lfs import check_not_lfs_pointer
from nnet3c.formats.model_config import read_streaming_config
from nnet3c.formats.model_directory import ModelDirectory
from nnet3c.formats.npy import read_npz
from nnet3c.importers import wavenet
from nnet3c.importers.onnx import read_onnx
from nnet3c.network import Network
from nnet3c.network.network import require_network

type FilePath = str | os.PathLike[str]


def load(
    path: FilePath, *configs: FilePath, seed: int = 0, time_axis: int | None = None
) -> Network:
    """Reads the model directory, Kaldi nnet3 model or config at `path`, then applies `configs`.

    Weights that a config does not supply are sampled with `seed`. An .onnx file is streamed
    along its input's `time_axis`, by default the one dynamic axis other than the batch.
    """
    return load_with_reader(read_file, list(map(validate_path, (path, *configs))), seed, time_axis)


def validate_path(path: FilePath) -> str:
    if not isinstance(path, str | os.PathLike):
        cause = f"The path has type {type(path).__name__}; expected str or os.PathLike."
        raise Error(cause, "Pass the name of a file or directory.")
    return os.fspath(path)


def load_with_reader(
    read_bytes: Callable[[str], bytes],
    filenames: Sequence[str],
    seed: int,
    time_axis: int | None = None,
) -> Network:
    """As `load`, with the model and its configs in `filenames`, each read by `read_bytes`."""
    model_name, *config_names = filenames
    path = Path(model_name)
    directory = ModelDirectory.from_path_if_directory(model_name)
    if path.suffix.lower() == ".onnx" and not directory:
        network = _parse_onnx(path, read_bytes(model_name), config_names, time_axis)
    elif time_axis is not None:
        cause = f"The time axis is {time_axis}, but only an .onnx file has a time axis to choose."
        raise Error(cause, "Omit the time axis.", model_name)
    else:
        if directory:
            filenames = [str(directory.model_path), *config_names]
        network = parse_network_files([(Path(name), read_bytes(name)) for name in filenames], seed)
    network = replace(network, files=(*network.files, *list_referenced_paths(filenames)))
    if directory and not config_names:
        network = replace(network, directory=str(directory.path.absolute()))
    return _apply_model_directory(network, directory, path) if directory else network


def _parse_onnx(
    path: Path, data: bytes, config_names: Sequence[str], time_axis: int | None
) -> Network:
    with add_error_context(path):
        check_not_lfs_pointer(data)
        if config_names:
            config = format_value(config_names[0])
            cause = f"The config {config} cannot be applied to an ONNX model."
            raise Error(cause, "Omit the config.")
        return read_onnx(data, path, time_axis)


def _apply_model_directory(network: Network, directory: ModelDirectory, path: Path) -> Network:
    """Returns `network` with the streaming options and the file list of `directory`."""
    config, defaulted_options = read_streaming_config(directory, network)
    if defaulted_options:
        message = f"{path} does not set these options, so by default {' '.join(defaulted_options)}"
        logging.getLogger("nnet3c").warning(message)
    return replace(network, files=(*network.files, *directory.list_files()), conventions=config)


def read_file(filename: str) -> bytes:
    path = Path(filename)
    with add_error_context(path):
        if "\0" in filename:
            raise Error("The path contains a NUL byte.", "Specify a model file.")
        if path.is_char_device():
            raise Error("The path is a character device, not a file.", "Specify a model file.")
        return path.read_bytes()


def parse_network_files(files: Sequence[tuple[Path, bytes]], seed: int) -> Network:
    """Builds a network from (path, contents) pairs: a model, .npz file or config, then configs."""
    (path, data), *configs = files
    base = None
    with add_error_context(path):
        if path.suffix.lower() == ".npz" and not configs:
            return parse_wavenet(data)
        if is_model(data):
            base = read_model(data)
            locations = {
                name: f"{path}: {location}" for name, location in base.node_locations.items()
            }
            base = replace(base, node_locations=locations)
    if base is not None and not configs:
        return base
    network = read_configs(configs if base else files, seed, base)
    message = f"{files[-1][0]} is a config, so its weights are random (seed {seed}), not trained."
    warnings.warn(message, RandomWeightsWarning, stacklevel=4)
    return network


def parse_wavenet(data: bytes) -> Network:
    return wavenet.wavenet(read_npz(data, wavenet.ARRAY_NAMES))


def save(network: Network, path: FilePath) -> None:
    """Writes a binary Kaldi model. The suffix .raw omits the transition model and the priors."""
    require_network(network, "save")
    path = Path(validate_path(path))
    suffix = path.suffix.lower()
    context = None
    with add_error_context(path):
        _check_kaldi_components(network)
        if suffix == ".mdl" and network.transition_model is None:
            cause = "A .mdl file holds a transition model, and this network has none."
            raise Error(cause, "Save it as .raw; Kaldi's nnet3-am-init can then create a .mdl.")
        if suffix != ".raw" and network.transition_model is not None:
            context = get_context(network)
    with write_atomically(path) as file, add_error_context(path):
        write_model(file, network, context)


def _check_kaldi_components(network: Network) -> None:
    for component in network.components.values():
        if component.custom_formula:
            cause = f"The network is not made of Kaldi's components: it has a {component.type}."
            raise Error(cause, "Keep the file or the arrays that the network was imported from.")
