"""Regenerates this directory's reference files with Kaldi: python -m tests.data.make"""

import tempfile
from pathlib import Path

import numpy as np

import nnet3c
from support.peers import install_kaldi
from tests.helpers import CONFIGS, DATA, create_noise, read_table, run_program, write_table

ALL_CONFIGS = [*sorted(CONFIGS.glob("*.config")), DATA / "every-component.config"]
FLAGS = ["--frames-per-chunk=12", "--frame-subsampling-factor=3", "--online-ivector-period=10"]
STORED_COLUMN_COUNT = 256
TOPOLOGY = """<Topology> <TopologyEntry> <ForPhones> 1 2 3 </ForPhones>
<State> 0 <PdfClass> 0 <Transition> 0 0.75 <Transition> 1 0.25 </State> <State> 1 </State>
</TopologyEntry> </Topology>"""


def create_arguments(model, directory):
    """Writes seeded inputs, and returns the arguments that nnet3c and kaldi-looped share."""
    dims = nnet3c.load(model).inputs
    flags = list(FLAGS)
    feats = write_table(f"ark:{directory}/feats.ark", {"u": create_noise(0, 40, dims["input"])})
    if "ivector" in dims:
        table = write_table(
            f"ark:{directory}/ivectors.ark", {"u": create_noise(1, 4, dims["ivector"])}
        )
        flags.append(f"--online-ivectors={table}")
    return [*flags, model, feats, f"ark:{directory}/out.ark"]


def compute_with_kaldi(kaldi, model, directory, *flags):
    run_program(kaldi / "kaldi-looped", *flags, *create_arguments(model, directory))
    return read_table(f"ark:{directory}/out.ark")["u"]


def main(kaldi, directory):
    outputs = {}
    for config in ALL_CONFIGS:
        nnet3c.save(nnet3c.load(config), model := directory / f"{config.stem}.raw")
        outputs[config.stem] = compute_with_kaldi(kaldi, model, directory)[:, :STORED_COLUMN_COUNT]
    run_program(kaldi / "nnet3-copy", "--binary=false", model, DATA / "every-component.txt")

    (directory / "topo").write_text(TOPOLOGY)
    (directory / "counts").write_text("[ 1 2 5 ]")
    for program, *arguments in (
        ("gmm-init-mono", "topo", 2, DATA / "gmm.mdl", "tree"),
        ("nnet3-am-init", DATA / "gmm.mdl", "tiny.raw", "0.mdl"),
        ("nnet3-am-adjust-priors", "0.mdl", "counts", DATA / "tiny.mdl"),
        ("nnet3-am-copy", "--binary=false", DATA / "tiny.mdl", DATA / "tiny.txt"),
    ):
        run_program(kaldi / program, *arguments, cwd=directory)
    flags = ["--use-priors=true", "--acoustic-scale=0.1"]
    outputs["tiny-scored"] = compute_with_kaldi(kaldi, DATA / "tiny.mdl", directory, *flags)
    np.savez(DATA / "kaldi-outputs.npz", **outputs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory_name:
        main(install_kaldi(), Path(directory_name))
