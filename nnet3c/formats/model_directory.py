"""Locates the files of a model directory, in Vosk's two layouts or that of Kaldi's online decoders.

Each file is located on demand, so a directory with no graph can still be inspected.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Literal

from nnet3c.errors import Error
from nnet3c.formats.kaldi.online_config import (
    EXTRACTOR_FILE_NAMES,
    FEATURE_KEYS,
    read_extractor_config,
    read_online_config,
)
from nnet3c.formats.kaldi.option_file import OptionFile

DEMO_DIRECTORY = Path(__file__).parent.parent / "demo_model"
_FEATURE_TYPES = ("mfcc", "fbank")
_MODEL_FILE_SUFFIXES = (
    *(".mdl", ".fst", ".conf", ".int", ".ie", ".dubm", ".mat", ".stats"),
    *("words.txt", "phones.txt"),
)


@dataclass(frozen=True, slots=True)
class FeatureFiles:
    feature_type: str
    config: Path | None
    add_pitch: bool
    pitch_config: Path | None
    global_stats: Path | None
    """If set, online CMVN is applied to the network's input."""
    cmvn_config: Path | None


@dataclass(frozen=True, slots=True)
class ExtractorFiles:
    extractor: Path
    ubm: Path
    lda: Path
    global_stats: Path
    splice_config: Path
    cmvn_config: Path
    options: OptionFile | None
    """The contents of ivector_extractor.conf. None for Vosk's ivector/, which has no such file."""


@dataclass(frozen=True, slots=True)
class GraphFiles:
    graph: Path
    """HCLG.fst, or HCLr.fst if `grammar` is set."""
    grammar: Path | None
    disambiguation: Path | None
    words: Path | None
    phones: Path | None
    word_boundaries: Path | None
    silence_phones: Path | None


@dataclass(frozen=True, slots=True)
class ModelDirectory:
    path: Path
    model_path: Path
    options: OptionFile
    """The contents of model.conf or online.conf. Empty in Vosk's old layout."""
    layout: Literal["vosk", "old-vosk", "kaldi"]

    @staticmethod
    def from_path(name: str | os.PathLike[str]) -> ModelDirectory:
        path = _resolve_name(name)
        model_path = _find_first_file([path / "am/final.mdl", path / "final.mdl"])
        if model_path is None:
            raise _create_missing_model_error(path)
        config = _find_first_file([path / "conf/model.conf", path / "conf/online.conf"])
        if config is None and _find_first_file([path / "mfcc.conf", path / "fbank.conf"]):
            return ModelDirectory(path, model_path, OptionFile(), "old-vosk")
        config = config or _find_first_file([path / "online.conf"])
        options = read_online_config(config)
        is_vosk = config is not None and config.name == "model.conf"
        return ModelDirectory(path, model_path, options, "vosk" if is_vosk else "kaldi")

    @staticmethod
    def from_path_if_directory(name: str) -> ModelDirectory | None:
        """Returns None if `name` is not a directory, such as the path of a model file."""
        return ModelDirectory.from_path(name) if os.path.isdir(_resolve_name(name)) else None

    def find_feature_files(self) -> FeatureFiles | None:
        """Returns None if the directory has no feature configuration."""
        has_online_config = self.layout == "kaldi" and self.options.path is not None
        # An online.conf in Vosk's layout may hold only decoder options, as model.conf does.
        has_feature_options = any(key in self.options for key in FEATURE_KEYS)
        if has_online_config and (has_feature_options or self.model_path.parent == self.path):
            return self._find_configured_feature_files()
        config = self._find_feature_config(_FEATURE_TYPES)
        if config is None:
            return None
        pitch_config = _find_first_file([config.with_name("pitch.conf")])
        stats = _find_first_file([self.model_path.with_name("global_cmvn.stats")])
        add_pitch = pitch_config is not None
        return FeatureFiles(config.stem, config, add_pitch, pitch_config, stats, None)

    def _find_configured_feature_files(self) -> FeatureFiles:
        options = self.options
        feature_type = options.get_string("feature-type", "mfcc")
        if feature_type not in _FEATURE_TYPES:
            raise options.create_error("feature-type", "Only mfcc and fbank are supported.")
        add_pitch = options.get_boolean("add-pitch", False)
        cmvn_config = self._require_option_file(options, "cmvn-config")
        stats = self._require_option_file(options, "global-cmvn-stats") if cmvn_config else None
        if cmvn_config and not stats:
            raise options.create_error("cmvn-config", "Add --global-cmvn-stats, which it requires.")
        pitch = self._require_option_file(options, "online-pitch-config") if add_pitch else None
        config = self._require_option_file(options, f"{feature_type}-config")
        config = config or self._find_feature_config([feature_type])
        return FeatureFiles(feature_type, config, add_pitch, pitch, stats, cmvn_config)

    def _find_feature_config(self, feature_types: Iterable[str]) -> Path | None:
        return _find_first_file(
            directory / f"{feature_type}.conf"
            for directory in (self.path / "conf", self.path)
            for feature_type in feature_types
        )

    def find_extractor_files(self) -> ExtractorFiles | None:
        """Returns None if the directory has no i-vector extractor."""
        vosk_directory = self.path / "ivector"
        has_vosk_extractor = os.path.isdir(vosk_directory)
        # Vosk's ivector/ replaces the config, which a repackaged directory may lack.
        find_config = self._find_option_file if has_vosk_extractor else self._require_option_file
        options, paths = None, []
        if config := find_config(self.options, "ivector-extraction-config"):
            options = read_extractor_config(config)
            for key in EXTRACTOR_FILE_NAMES:
                if not (path := self._require_option_file(options, key)):
                    raise Error(f"--{key} is missing.", f"Add --{key}=FILE.", str(config))
                paths.append(path)
        elif has_vosk_extractor:
            for name in EXTRACTOR_FILE_NAMES.values():
                path = _find_first_file([vosk_directory / name, self.path / "conf" / name])
                paths.append(path or _require_file(vosk_directory / name, vosk_directory))
        else:
            return None
        extractor, ubm, lda, stats, splice_config, cmvn_config = paths
        return ExtractorFiles(extractor, ubm, lda, stats, splice_config, cmvn_config, options)

    def find_graph_files(self, graph_path: str | os.PathLike[str] | None = None) -> GraphFiles:
        """`graph_path` is a graph's directory or file, which replaces the model's own graph."""
        model_directories = [self.path / "graph", self.path]
        search_directories = model_directories if graph_path is None else [Path(graph_path)]
        fst_path = _find_first_file(
            directory / name
            for directory in search_directories
            for name in ("HCLG.fst", "HCLr.fst", "")
        )
        if fst_path is None:
            cause = "No graph was found; expected HCLG.fst or HCLr.fst."
            remedy = "Set the graph option to the output directory of Kaldi's mkgraph.sh."
            raise Error(cause, remedy, str(graph_path or self.path))
        grammar = disambiguation = None
        if fst_path.name == "HCLr.fst":
            grammar = _require_file(fst_path.with_name("Gr.fst"), fst_path)
            disambiguation = _require_file(fst_path.with_name("disambig_tid.int"), fst_path)

        def find_phone_file(name: str) -> Path | None:
            # Phones belong to the acoustic model, so its files are valid for any graph.
            return _find_first_file(
                directory / subdirectory / name
                for directory in (fst_path.parent, *model_directories)
                for subdirectory in ("phones", "")
            )

        words = _find_first_file([fst_path.with_name("words.txt")])
        words = words or self._find_option_file(self.options, "word-symbol-table")
        phone_files = map(find_phone_file, ("phones.txt", "word_boundary.int", "silence.csl"))
        return GraphFiles(fst_path, grammar, disambiguation, words, *phone_files)

    def list_files(self, graph_path: str | None = None) -> list[str]:
        """Returns the model files in this directory and in `graph_path`, selected by name."""
        roots = [self.path, Path(graph_path)] if graph_path else [self.path]
        patterns = ("*", "*/*", "*/phones/*")
        descendants = [
            path for root in roots for pattern in patterns for path in root.glob(pattern)
        ]
        paths = [*roots, *descendants]
        return [str(path) for path in paths if path.name.endswith(_MODEL_FILE_SUFFIXES)]

    def _require_option_file(self, options: OptionFile, key: str) -> Path | None:
        """As `_find_option_file`, but raises if `key` is set and its file does not exist."""
        path, value = self._find_option_file(options, key), options.get_string(key)
        if value and not path:
            name = PureWindowsPath(value).name
            raise options.create_error(
                key, f"The file does not exist, and {self.path} has no {name}."
            )
        return path

    def _find_option_file(self, options: OptionFile, key: str) -> Path | None:
        """Returns the file that option `key` names, or a file of that name in this directory.

        The option often holds a path on the training machine.
        """
        if not (value := options.get_string(key)):
            return None
        original_path = PureWindowsPath(value)  # Splits at slashes and backslashes.
        parent = original_path.parent.name
        subdirectories = ["conf", "ivector_extractor", "ivector", ""]
        if key == "global-cmvn-stats":
            # The network and the extractor each have a file of this name, with different content.
            is_network_option = options.path == self.options.path
            if is_network_option and not (parent == "ivector" or parent.endswith("extractor")):
                subdirectories = ["", "am", "conf"]
            elif not os.path.isfile(self.path / "final.ie"):
                subdirectories.remove("")
        if parent:
            subdirectories.insert(0, parent)
        relocated_paths = (self.path / name / original_path.name for name in subdirectories)
        return _find_first_file([self.path / value, *relocated_paths, Path(value)])


def _resolve_name(name: str | os.PathLike[str]) -> Path:
    """Maps `demo` to the bundled model, unless the working directory has an entry of that name."""
    return DEMO_DIRECTORY if os.fspath(name) == "demo" and not os.path.lexists(name) else Path(name)


def _find_first_file(paths: Iterable[Path]) -> Path | None:
    return next(filter(os.path.isfile, paths), None)


def _require_file(path: Path, required_by: Path) -> Path:
    if not os.path.isfile(path):
        remedy = "Unpack or copy the whole model directory again."
        raise Error(f"The file is missing, and {required_by} requires it.", remedy, str(path))
    return path


def _create_missing_model_error(path: Path) -> Error:
    if not os.path.isdir(path):
        is_file = os.path.exists(path)
        cause = "The path is a file; expected a directory." if is_file else "No such directory."
        remedy = "Specify an unpacked Vosk or Kaldi model directory."
    else:
        cause = "The directory contains neither am/final.mdl nor final.mdl."
        remedy = (
            "Specify a Vosk model, or the output directory of Kaldi's prepare_online_decoding.sh."
        )
        if nested_model := _find_first_file(
            [*path.glob("*/am/final.mdl"), *path.glob("*/final.mdl")]
        ):
            remedy = f"Specify {shlex.quote(str(path / nested_model.relative_to(path).parts[0]))}."
    if path == Path("demo") and os.path.lexists(path):
        remedy += f" The path shadows the bundled model of that name, which is {DEMO_DIRECTORY}."
    return Error(cause, remedy, str(path))
