"""Stores nnet3-compute's outputs for the offline modes: python -m tests.data.offline.make"""

import tempfile
from pathlib import Path

import numpy as np

import nnet3c
from support import peers
from tests.helpers import DATA, create_noise, read_table, run_program, write_table

DIRECTORY = DATA / "offline"
SPEECH_ACTIVITY = DIRECTORY / "speech-activity.config"
BIDIRECTIONAL = DIRECTORY / "bidirectional.config"
RECIPE_FLAGS = [
    "--frames-per-chunk=150",
    "--frame-subsampling-factor=3",
    "--extra-left-context=79",
    "--extra-right-context=21",
    "--extra-left-context-initial=0",
    "--extra-right-context-final=0",
]
# Each case is (config, mode, flags, frame counts).
CASES = {
    "default-chunks": (SPEECH_ACTIVITY, "chunked", [], (1, 54, 230)),
    "recipe-chunks": (SPEECH_ACTIVITY, "chunked", RECIPE_FLAGS, (100, 500)),
    "whole": (SPEECH_ACTIVITY, "whole", [], (1, 200)),
    "whole-long": (SPEECH_ACTIVITY, "whole", ["--frame-subsampling-factor=3"], (1200, 3800)),
    "bidirectional-chunks": (BIDIRECTIONAL, "chunked", ["--extra-right-context=7"], (3, 120)),
    "bidirectional-whole": (BIDIRECTIONAL, "whole", [], (3, 120)),
    "recurrent-whole": (DATA.parent.parent / "configs/tdnn-lstm.config", "whole", [], (30,)),
}
STORED_COLUMN_COUNT = 8


def create_arguments(network, frame_counts, directory):
    """Writes the model and its inputs. Returns the arguments that both programs take."""
    nnet3c.save(network, model := directory / "model.raw")
    features = {f"u{n}": create_noise(n, n, network.inputs["input"]) for n in frame_counts}
    arguments = [model, write_table(f"ark:{directory}/feats.ark", features)]
    if dim := network.inputs.get("ivector"):
        ivectors = {f"u{n}": create_noise(n + 1, n // 10 + 1, dim) for n in frame_counts}
        table = write_table(f"ark:{directory}/ivectors.ark", ivectors)
        arguments = [f"--online-ivectors={table}", "--online-ivector-period=10", *arguments]
    return [*arguments, f"ark:{directory}/out.ark"]


def compute_with_kaldi(mode, arguments):
    flags = ["--frames-per-chunk=100000"] if mode == "whole" else []
    run_program(peers.KALDI_BIN_DIRECTORY / "nnet3-compute", "--use-gpu=no", *flags, *arguments)
    return read_table(arguments[-1])


if __name__ == "__main__":
    outputs = {}
    for name, (config, mode, flags, frame_counts) in CASES.items():
        with tempfile.TemporaryDirectory() as directory:
            arguments = create_arguments(nnet3c.load(config), frame_counts, Path(directory))
            matrices = compute_with_kaldi(mode, [*flags, *arguments]).values()
            outputs[name] = np.vstack([*matrices])[:, :STORED_COLUMN_COUNT]
    np.savez_compressed(DIRECTORY / "nnet3-compute.npz", **outputs)
