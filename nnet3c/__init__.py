"""A compiler and virtual machine for streaming Kaldi nnet3 networks."""

import importlib
from typing import TYPE_CHECKING

from nnet3c import compiler
from nnet3c.advisor.advisor import Advice, advise
from nnet3c.convolution import conv1d_backward, conv1d_forward
from nnet3c.errors import Error, RandomWeightsWarning
from nnet3c.importers.conv1d import conv1d
from nnet3c.importers.wavenet import wavenet
from nnet3c.loading import load, save
from nnet3c.network import Network
from nnet3c.runtime.batch import Batch
from nnet3c.runtime.inputs import Utterance
from nnet3c.runtime.model import Model, compile  # noqa: A004
from nnet3c.runtime.stream import Stream

if TYPE_CHECKING:
    from nnet3c.asr.recognizer import Recognizer
    from nnet3c.asr.results import Alternative, Phone, Result, Transcript, Word
    from nnet3c.asr.stream import RecognitionStream, StreamError

__version__ = "0.1.0"
__all__ = [
    "Advice",
    "Alternative",
    "Batch",
    "Error",
    "Model",
    "Network",
    "Phone",
    "RandomWeightsWarning",
    "RecognitionStream",
    "Recognizer",
    "Result",
    "Stream",
    "StreamError",
    "Transcript",
    "Utterance",
    "Word",
    "advise",
    "compile",
    "compiler",
    "conv1d",
    "conv1d_backward",
    "conv1d_forward",
    "load",
    "save",
    "wavenet",
]
# These modules load Numba, so they are imported on first use.
_LAZY_EXPORT_MODULES = {
    "Recognizer": "nnet3c.asr.recognizer",
    **dict.fromkeys(("RecognitionStream", "StreamError"), "nnet3c.asr.stream"),
    **dict.fromkeys(("Alternative", "Phone", "Result", "Transcript", "Word"), "nnet3c.asr.results"),
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module 'nnet3c' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_EXPORT_MODULES[name]), name)
