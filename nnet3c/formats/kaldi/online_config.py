"""The option names that Kaldi's online decoders accept in their config files."""

from pathlib import Path

from nnet3c.formats.kaldi.option_file import OptionFile

FEATURE_KEYS = (
    *("feature-type", "mfcc-config", "fbank-config", "plp-config", "add-pitch"),
    *("online-pitch-config", "cmvn-config", "global-cmvn-stats"),
)
_ENDPOINT_RULE_KEYS = (
    *("must-contain-nonsilence", "min-trailing-silence", "max-relative-cost"),
    "min-utterance-length",
)
ONLINE_CONFIG_KEYS = (
    *("frames-per-chunk", "frame-subsampling-factor", "extra-left-context-initial"),
    *("acoustic-scale", "beam", "lattice-beam", "max-active", "min-active", "beam-delta"),
    *FEATURE_KEYS,
    "ivector-extraction-config",
    *(f"ivector-silence-weighting.{name}" for name in ("silence-weight", "silence-phones")),
    "ivector-silence-weighting.max-state-duration",
    "endpoint.silence-phones",
    *(f"endpoint.rule{number}.{key}" for number in range(1, 6) for key in _ENDPOINT_RULE_KEYS),
    *("do-endpointing", "word-symbol-table", "online", "chunk-length"),
    # These configure the threads, sockets and output of Kaldi's online2 programs, and are unused.
    *("num-threads-startup", "port-num", "read-timeout", "samp-freq", "output-period"),
    *("produce-time", "wake-word-id", "print-ivector-dim", "apply-log", "pad-input"),
    *("simulate-realtime-decoding", "modify-ivector-config", "max-buffered-features"),
    *("feature-batch-size", "nnet-batch-size", "max-nnet-batch-size", "max-loglikes-copy"),
    "decode-batch-sie",  # Kaldi's spelling.
)
_IGNORED_ONLINE_PREFIXES = (
    *("optimization.", "computation.", "debug-computation", "determinize-", "hash-ratio"),
    *("prune-interval", "max-mem", "delta", "minimize", "phone-determinize", "word-determinize"),
    "memory-pool-",
)
EXTRACTOR_FILE_NAMES = {
    "ivector-extractor": "final.ie",
    "diag-ubm": "final.dubm",
    "lda-matrix": "final.mat",
    "global-cmvn-stats": "global_cmvn.stats",
    "splice-config": "splice.conf",
    "cmvn-config": "online_cmvn.conf",
}
"""For each option that names a file of the i-vector extractor, that file's conventional name."""
_EXTRACTOR_KEYS = (
    *EXTRACTOR_FILE_NAMES,
    *("ivector-period", "num-gselect", "min-post", "posterior-scale", "max-count", "num-cg-iters"),
    "online-cmvn-iextractor",
)
# These select among Kaldi's online modes. A stream always uses its most recent i-vector.
_IGNORED_EXTRACTOR_PREFIXES = ("max-remembered-frames", "use-most-recent-", "greedy-")


def read_online_config(path: Path | None) -> OptionFile:
    """Reads Kaldi's online.conf or Vosk's model.conf. Returns no options if `path` is None."""
    return OptionFile.read(path, ONLINE_CONFIG_KEYS, _IGNORED_ONLINE_PREFIXES)


def read_extractor_config(path: Path) -> OptionFile:
    return OptionFile.read(path, _EXTRACTOR_KEYS, _IGNORED_EXTRACTOR_PREFIXES)
