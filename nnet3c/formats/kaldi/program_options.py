"""Options of Kaldi's programs that some commands and option files of nnet3c do not have.

A similarly spelled option usually means something else, so these get an explanation instead of a
spelling suggestion.
"""

import re
from collections.abc import Mapping

from nnet3c.errors import UsageError

LATTICE_OPTIONS = (
    "delta|max-mem|minimize|determinize-lattice|(phone|word)-determinize|prune-interval"
)
PARALLELISM_OPTIONS = (
    "(edge-)?minibatch-size|partial-minibatch-factor|ensure-exact-final-context"
    "|num-threads(-total)?"
)
_MODEL_OPTION_REMEDY = "Set it in the model's conf/model.conf or conf/online.conf."
_REMEDIES = {
    "extra-left-context": (
        "Remove it. nnet3c carries all left context from chunk to chunk, "
        "as Kaldi's looped decoders do."
    ),
    "extra-right-context(-final)?": "Remove it. Kaldi's looped decoders do not have it either.",
    "word-symbol-table": "Remove it. nnet3c reads the words.txt beside the graph.",
    "online": "Remove it. nnet3c always estimates i-vectors online.",
    "chunk-length": "Remove it. Results do not depend on the length of the audio blocks.",
    "srand|binary": "Remove it. It has no effect on recognition.",
    LATTICE_OPTIONS: "Remove it. nnet3c's lattices are controlled by the lattice beam.",
    PARALLELISM_OPTIONS: "Remove it. The caller sets the batch size and the thread count.",
    r"do-endpointing|endpoint\..+": _MODEL_OPTION_REMEDY,
    "extra-left-context-initial|beam-delta|feature-type|add-pitch": _MODEL_OPTION_REMEDY,
    r"global-cmvn-stats|ivector-silence-weighting\..+": _MODEL_OPTION_REMEDY,
    "(mfcc|fbank|plp|cmvn|online-pitch|ivector-extraction)-config": _MODEL_OPTION_REMEDY,
    "allow-partial": "Remove it. nnet3c returns the best path even if it reaches no final state.",
}


def reject_kaldi_option(name: str, extra_remedies: Mapping[str, str] | None = None) -> None:
    """Raises if `--name`, which the caller does not accept, is one of Kaldi's options.

    `extra_remedies` maps name patterns to remedies, and takes precedence over the defaults.
    """
    for pattern, remedy in (*(extra_remedies or {}).items(), *_REMEDIES.items()):
        if re.fullmatch(pattern, name):
            raise UsageError(f"Kaldi's option --{name[:100]} is not supported here.", remedy)
