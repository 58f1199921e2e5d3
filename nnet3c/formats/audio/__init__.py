"""Reads audio from files, pipes and arrays.

`signatures` identifies a format, and `wav`, `sndfile` or `ffmpeg` decodes it to a track. The last
two modules are imported only for a file that needs them. `reader` chooses among the three.
"""

from nnet3c.formats.audio.byte_stream import spool_to_file
from nnet3c.formats.audio.reader import Audio, AudioFile, open_audio, open_audio_stream
from nnet3c.formats.audio.samples import (
    MAX_SAMPLE_RATE,
    MIN_SAMPLE_RATE,
    Samples,
    convert_to_mono,
    mix_channels,
    scale_samples,
    validate_sample_rate,
)
from nnet3c.formats.audio.signatures import has_header

__all__ = [
    "MAX_SAMPLE_RATE",
    "MIN_SAMPLE_RATE",
    "Audio",
    "AudioFile",
    "Samples",
    "convert_to_mono",
    "has_header",
    "mix_channels",
    "open_audio",
    "open_audio_stream",
    "scale_samples",
    "spool_to_file",
    "validate_sample_rate",
]
