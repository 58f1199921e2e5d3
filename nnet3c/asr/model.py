"""Loads everything that the streams of a recognizer share."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nnet3c.asr.config import DecoderConfig, list_assumed_beams
from nnet3c.decoder.beam_search import SearchSpace
from nnet3c.decoder.decoding_graph import DecodingGraph
from nnet3c.decoder.endpoint_detection import EndpointDetector
from nnet3c.decoder.search_state import PruningOptions
from nnet3c.errors import add_error_context, create_mismatch_error
from nnet3c.features.pipeline import FrontEnd
from nnet3c.formats.model_config import read_streaming_config
from nnet3c.formats.model_directory import GraphFiles, ModelDirectory
from nnet3c.formats.symbol_table import read_labels
from nnet3c.jit import logger
from nnet3c.lattice.phones import PhoneTable
from nnet3c.loading import load
from nnet3c.network import Network
from nnet3c.runtime.model import BackendName, Model, compile  # noqa: A004
from nnet3c.runtime.precision import Precision


class StreamConfig:
    """A `DecoderConfig`, with the values that the search derives from it and from `phones`."""

    def __init__(self, options: DecoderConfig, phones: PhoneTable, row_seconds: float) -> None:
        self.options = options
        self.beams = PruningOptions(
            options.beam,
            options.lattice_beam,
            min(options.min_active, options.max_active),
            options.max_active,
            options.beam_delta,
        )
        silence_phones = options.endpoint["silence-phones"]
        is_silence = phones.create_transition_mask(silence_phones)
        rules = options.create_endpoint_rules()
        self.detector = EndpointDetector.from_rules(rules, is_silence, row_seconds)
        self.is_ivector_silence = phones.create_transition_mask(
            list(options.ivector_silence_phones or silence_phones)
        )
        """By transition id: whether the frame has `silence_weight` in the i-vector."""


class RecognizerModel:
    """The front end, compiled network, graph and default options. Immutable after loading."""

    def __init__(
        self,
        directory: ModelDirectory,
        graph_path: str | None,
        settings: Mapping[str, Any],
        backend: BackendName,
        precision: Precision,
        threads: int,
    ) -> None:
        """`settings` is a result of `validate_settings`. Logs assumed and unused options."""
        options = DecoderConfig.from_model(directory, settings)
        graph_files = directory.find_graph_files(graph_path)
        network = load(directory.model_path)
        streaming_config, assumed_options = read_streaming_config(
            directory,
            network,
            acoustic_scale=options.acoustic_scale,
            frame_subsampling_factor=options.frame_subsampling_factor,
            frames_per_chunk=options.frames_per_chunk,
        )
        self.acoustic_scale = streaming_config.acoustic_scale
        self.phones = PhoneTable(network, directory.model_path, graph_files)
        _check_pdf_count(self.phones, network, directory)

        assumed_options += list_assumed_beams(directory, settings)
        if not options.endpoint.get("silence-phones"):
            silence_phones = _find_silence_phones(graph_files, self.phones)
            options = options.apply_settings({"endpoint": {"silence-phones": silence_phones}})
            if not silence_phones and "silence_weight" not in settings:
                options = replace(options, silence_weight=1.0)
            phone_list = ":".join(map(str, silence_phones)) or "none"
            assumed_options.append(f"--endpoint.silence-phones={phone_list}")

        self.front_end = FrontEnd(directory, network, options.dither)
        with add_error_context(directory.model_path):
            network = replace(network, conventions=streaming_config)
            self.acoustic_model: Model = compile(
                network, backend=backend, precision=precision, threads=threads
            )
        del network  # Frees its weights before the graph is loaded, to lower the peak memory.
        subsampling_factor = self.acoustic_model.frame_subsampling_factor
        self.row_seconds = self.front_end.frame_seconds * subsampling_factor
        """The duration of one row of the network's output."""
        self.default_config = StreamConfig(options, self.phones, self.row_seconds)
        self.decoding_graph = DecodingGraph(
            graph_files, directory.model_path, len(self.phones.pdf_ids) - 1
        )
        self.decoding_graph.check_transition_ids(self.phones)
        self.search_space = SearchSpace(self.decoding_graph.graph, self.phones.pdf_ids)

        for message in list_unsupported_features(directory):
            logger.warning(message)
        if assumed_options:
            assumed_text = " ".join(assumed_options)
            logger.warning(
                f"{directory.path} does not set these options, so assuming {assumed_text}"
            )
        if self.phones.boundary_types is None:
            logger.warning(
                f"{graph_files.graph} has no word_boundary.int, so word times are approximate."
            )

    def create_stream_config(self, settings: Mapping[str, Any]) -> StreamConfig:
        """Returns `default_config` with `settings`, a result of `validate_settings`, applied."""
        if not settings:
            return self.default_config
        options = self.default_config.options.apply_settings(settings)
        return StreamConfig(options, self.phones, self.row_seconds)


def _check_pdf_count(phones: PhoneTable, network: Network, directory: ModelDirectory) -> None:
    pdf_count = int(phones.pdf_ids.max()) + 1
    output_dim = network.outputs.get("output", 0)
    if pdf_count != output_dim:
        raise create_mismatch_error(
            f"The transition model of {directory.model_path}",
            f"has {pdf_count} pdfs",
            "its network",
            f"has {output_dim} outputs",
        )


def _find_silence_phones(files: GraphFiles, phones: PhoneTable) -> list[int]:
    """Returns the phones in silence.csl or, without that file, the `nonword` phones."""
    if files.silence_phones:
        return list(read_labels(files.silence_phones))
    return [
        phone for phone, position in phones.positions.items() if phone and position == "nonword"
    ]


def list_unsupported_features(directory: ModelDirectory) -> list[str]:
    """Returns a warning for each file or option in `directory` that decoding ignores."""
    options = directory.options
    rescorers = {"rescore": "rescoring with a larger n-gram", "rnnlm": "rescoring with an RNN LM"}
    messages = [
        f"{directory.path / name} is not used: {feature} is not supported, so expect more errors "
        "than Vosk makes with this model."
        for name, feature in rescorers.items()
        if os.path.exists(directory.path / name)
    ]
    duration_key = "ivector-silence-weighting.max-state-duration"
    if options.get_float(duration_key, -1) > 0:
        messages.append(f"--{duration_key} in {options.path} is not supported, and is not used.")
    is_online = options.get_boolean("online", True) and options.get_float("chunk-length", 1) > 0
    if not is_online:
        messages.append(
            f"{options.path} requests whole-utterance i-vectors (--online=false, or "
            "--chunk-length of 0 or less), which are not supported. Online i-vectors are used."
        )
    return messages
