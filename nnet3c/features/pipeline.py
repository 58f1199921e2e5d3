"""Converts audio to the network's inputs, as configured by a model directory."""

import threading
from functools import cached_property
from pathlib import Path

import numpy as np
import soxr

from nnet3c.arrays import Floats
from nnet3c.errors import Error, create_mismatch_error
from nnet3c.features.bandwidth import BandwidthExtension, compute_divergence, create_extension
from nnet3c.features.cmvn import CmvnOptions
from nnet3c.features.frame_stream import FrameStream
from nnet3c.features.ivector_extractor import IvectorExtractor
from nnet3c.features.mfcc import MelTransform
from nnet3c.features.network_inputs import compute_offline_inputs
from nnet3c.features.options import FeatureOptions
from nnet3c.formats.array_cache import load_or_prepare_arrays
from nnet3c.formats.audio import MIN_SAMPLE_RATE, Audio, open_audio, validate_sample_rate
from nnet3c.formats.model_directory import DEMO_DIRECTORY, ModelDirectory
from nnet3c.jit import logger
from nnet3c.loading import load
from nnet3c.network import Network
from nnet3c.network.conventions import IVECTOR
from nnet3c.runtime.inputs import Utterance
from nnet3c.runtime.model import compile  # noqa: A004

CALIBRATION_CLIP = DEMO_DIRECTORY / "clip.wav"


class FrontEnd:
    """A model's feature options, CMVN and i-vector extractor, checked against its network."""

    def __init__(
        self, directory: ModelDirectory, network: Network, dither: float | None = None
    ) -> None:
        """`dither` overrides the model's feature config."""
        self.cmvn: CmvnOptions | None = None
        self.extractor: IvectorExtractor | None = None
        self.frame_seconds = 0.01
        self._directory = directory
        self._feature_options: FeatureOptions | None = None
        self._extensions_by_rate: dict[int, BandwidthExtension | None] = {}
        self._upsampling_lock = threading.Lock()
        files = directory.find_feature_files()
        if files is None:
            return
        self._feature_options = options = FeatureOptions(files, dither)
        self._transform = MelTransform.from_options(options)
        self.frame_seconds = options.samples_per_shift / options.sample_rate
        self._config_path = files.config or directory.options.path
        self._check_dim(directory.model_path, network.inputs.get("input", 0), options.dim)
        if files.global_stats:
            self.cmvn = CmvnOptions.from_files(files.global_stats, files.cmvn_config)
            self._check_dim(files.global_stats, self.cmvn.dim, options.dim)
        self.extractor = self._load_extractor(network.inputs.get(IVECTOR, 0), options.base_dim)

    def _check_dim(self, path: Path, expected_dim: int, feature_dim: int) -> None:
        """Raises unless the features have the `expected_dim` of the file at `path`."""
        if feature_dim != expected_dim:
            raise create_mismatch_error(
                self._config_path,
                f"gives {feature_dim} values per frame",
                path,
                f"takes {expected_dim}",
            )

    def _load_extractor(self, ivector_dim: int, feature_dim: int) -> IvectorExtractor | None:
        directory = self._directory
        files = directory.find_extractor_files()
        if files is None:
            if ivector_dim:
                raise create_mismatch_error(
                    directory.model_path, "takes i-vectors", directory.path, "has no extractor"
                )
            return None
        extractor = IvectorExtractor.from_files(files)
        if extractor.dim != ivector_dim:
            raise create_mismatch_error(
                files.extractor,
                f"gives i-vectors of dimension {extractor.dim}",
                directory.model_path,
                f"takes {ivector_dim or 'none'}",
            )
        self._check_dim(files.global_stats, extractor.cmvn.dim, feature_dim)
        return extractor

    def get_feature_options(self) -> FeatureOptions:
        """Returns the feature options. Raises if the model directory has none."""
        if self._feature_options is None:
            cause = (
                "The directory has no feature config; "
                "expected mfcc.conf, fbank.conf or conf/online.conf."
            )
            remedy = "Run Kaldi's prepare_online_decoding.sh on it, or give features as the input."
            raise Error(cause, remedy, str(self._directory.path))
        return self._feature_options

    def create_frame_stream(self, sample_rate: float) -> FrameStream:
        """Returns a new stream's state. Logs a warning once for each rate that is upsampled."""
        options, rate = self.get_feature_options(), validate_sample_rate(sample_rate)
        if rate >= options.sample_rate:
            return FrameStream(options, self._transform, rate)
        with self._upsampling_lock:
            if rate not in self._extensions_by_rate:
                _warn_of_upsampling(options, rate)
                extension = self._create_extension(rate)
                is_used = extension is not None and self._benefits_from_extension
                self._extensions_by_rate[rate] = extension if is_used else None
        return FrameStream(options, self._transform, rate, self._extensions_by_rate[rate])

    def _create_extension(self, rate: int) -> BandwidthExtension | None:
        cmvn = self.extractor.cmvn if self.extractor else self.cmvn
        return create_extension(self.get_feature_options(), cmvn.moments, rate) if cmvn else None

    @cached_property
    def _benefits_from_extension(self) -> bool:
        """Whether bandwidth extension brings the scores of narrowband audio closer to wideband's.

        Extension helps a model trained only on wideband audio, and harms one also trained on
        upsampled audio. No model file records the training data, so the effect is measured.
        """
        files = self._directory.find_feature_files()
        assert files is not None
        sources = [self._directory.model_path, *filter(None, [files.config]), CALIBRATION_CLIP]
        # The model's own dither, so that the cached result is the same for every caller.
        (divergences,) = load_or_prepare_arrays(
            sources, lambda: [self._measure_divergences(FeatureOptions(files))]
        )
        return bool(divergences[1] < divergences[0])

    def _measure_divergences(self, options: FeatureOptions) -> Floats:
        """Returns the divergence of the scores of `CALIBRATION_CLIP` at half the model's rate from
        those at the full rate: without bandwidth extension, and with it."""
        try:
            model = compile(
                load(self._directory.model_path), frame_subsampling_factor=3, backend="numpy"
            )
        except Error:  # The network needs the caller's options, such as its look-ahead.
            return np.zeros(2)
        with open_audio(CALIBRATION_CLIP) as audio:
            samples = np.concatenate([*audio.blocks])[:, 0]
        narrow_rate = max(options.sample_rate // 2, MIN_SAMPLE_RATE)
        narrow_samples = soxr.resample(samples, audio.rate, narrow_rate)
        transform = MelTransform.from_options(options)
        wideband = FrameStream(options, transform, audio.rate).extract_frames([samples])
        upsampled, extended = (
            FrameStream(options, transform, narrow_rate, extension).extract_frames([narrow_samples])
            for extension in (None, self._create_extension(narrow_rate))
        )
        frame_count = min(len(wideband), len(upsampled))
        expected, *candidates = (
            model.run_many([self._create_utterance(frames[:frame_count])])[0]
            for frames in (wideband, upsampled, extended)
        )
        return np.array([compute_divergence(expected, scores) for scores in candidates])

    def compute_utterance(self, audio: Audio) -> Utterance:
        """Returns the features of `audio`, with the i-vectors of ivector-extract-online2."""
        return self._create_utterance(
            self.create_frame_stream(audio.rate).extract_frames(audio.blocks)
        )

    def _create_utterance(self, frames: Floats) -> Utterance:
        inputs, ivectors = compute_offline_inputs(self.cmvn, self.extractor, frames)
        if self.extractor is None or not len(frames):
            return Utterance(inputs)
        return Utterance(inputs, None, ivectors, self.extractor.period)


def _warn_of_upsampling(options: FeatureOptions, rate: int) -> None:
    message = f"Upsampling audio from {rate:,} Hz to the model's {options.sample_rate:,} Hz."
    if (high := options.frequency_range[1]) > rate / 2:
        message += f" It lacks the band from {rate / 2:,g} to {high:,g} Hz, so expect more errors."
    logger.warning(message)
