"""Explains Kaldi's flags that a command does not have, and names nnet3c's equivalent flags."""

from nnet3c.formats.kaldi import program_options

_FLAG_REMEDIES = {
    "do-endpointing": "Use `nnet3c decode` with --endpointing or --no-endpointing.",
    r"endpoint\..+": "Use `nnet3c decode` with --endpoint NAME=VALUE.",
    "srand": "Use --seed for the random weights of a config.",
    "binary": "Remove it. See the command's --help for its output formats.",
    program_options.LATTICE_OPTIONS: (
        "Remove it. nnet3c's lattices are controlled by --lattice-beam."
    ),
    program_options.PARALLELISM_OPTIONS: (
        "Remove it. Use --jobs or --threads for parallel computation."
    ),
}


def reject_kaldi_flag(name: str) -> None:
    """Raises if `--name`, which the command does not accept, is a flag of a Kaldi program."""
    program_options.reject_kaldi_option(name, _FLAG_REMEDIES)
