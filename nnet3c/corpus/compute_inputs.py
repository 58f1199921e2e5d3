"""The input of `compute`: a feature table with its i-vectors, or recordings."""

from dataclasses import dataclass
from typing import NamedTuple

from nnet3c.corpus.recordings import find_recordings
from nnet3c.corpus.utterances import FeatureTables
from nnet3c.errors import Error, format_value
from nnet3c.formats.kaldi.wav_scp import Recording, list_recording_paths
from nnet3c.formats.model_directory import ModelDirectory


class IvectorOptions(NamedTuple):
    ivectors: str | None
    online_ivectors: str | None
    online_ivector_period: int
    utt2spk: str | None


class AudioInputs(NamedTuple):
    recordings: list[Recording]
    model_directory: ModelDirectory
    """Supplies the feature settings and the i-vector extractor."""
    allow_commands: bool


@dataclass(frozen=True, slots=True)
class ComputeInputs:
    source: FeatureTables | AudioInputs
    item_count: int | None
    """None if the count is unknown until the table has been read."""
    files: list[str]
    """The files that are read, which no output may overwrite."""


def find_compute_inputs(
    model: str,
    names: list[str],
    ivector_options: IvectorOptions,
    segments: str | None,
    channel: int | None,
    allow_commands: bool,
) -> ComputeInputs:
    """Resolves `names` to a feature table or, if `model` is a model directory, to recordings."""
    model_directory = ModelDirectory.from_path_if_directory(model)
    recordings = find_recordings(["ark:-"] if names == ["-"] else names, None, segments, channel)
    if not recordings:
        tables = FeatureTables.from_specifiers(names[0], *ivector_options, allow_commands)
        return ComputeInputs(
            tables, tables.features.entry_count, [*tables.list_files(), segments or ""]
        )
    if not model_directory:
        raise Error(
            f"{format_value(names[0], 200)} is not a table of features, "
            "and audio needs a model directory.",
            "Write ark:FILE, scp:FILE or FILE.npy, or specify the model directory as MODEL.",
        )
    if any(ivector_options):
        cause = "The i-vector options apply to features, not audio."
        raise Error(cause, "Remove the i-vector options, or specify a feature table as FEATS.")
    audio = AudioInputs(recordings, model_directory, allow_commands)
    return ComputeInputs(
        audio, len(recordings), [*list_recording_paths(recordings), segments or ""]
    )
