"""Computes a Vosk model's features and online i-vectors with Kaldi's programs."""

import shlex
import subprocess
from pathlib import Path

import soundfile


def extract_features_and_ivectors(
    kaldi_bin: Path, model_directory: Path, clips: list[Path], output_directory: Path
) -> tuple[str, str]:
    """Returns the rspecifiers of the features and the i-vectors of `clips` (16 kHz mono)."""
    keys = [f"clip{index:03}" for index in range(len(clips))]
    for key, clip in zip(keys, clips):
        soundfile.write(output_directory / f"{key}.wav", *soundfile.read(clip, dtype="int16"))
    (output_directory / "wav.scp").write_text("".join(f"{key} {key}.wav\n" for key in keys))
    (output_directory / "spk2utt").write_text("".join(f"{key} {key}\n" for key in keys))
    model = shlex.quote(str(model_directory))
    for command in (
        f"compute-mfcc-feats --config={model}/conf/mfcc.conf --dither=0 scp:wav.scp ark:feats.ark",
        f"""ivector-extract-online2 --splice-config={model}/ivector/splice.conf --max-count=100
        --cmvn-config={model}/ivector/online_cmvn.conf --lda-matrix={model}/ivector/final.mat
        --global-cmvn-stats={model}/ivector/global_cmvn.stats --diag-ubm={model}/ivector/final.dubm
        --ivector-extractor={model}/ivector/final.ie ark:spk2utt ark:feats.ark ark:ivectors.ark""",
    ):
        program, *arguments = shlex.split(command)
        subprocess.run(
            [kaldi_bin / program, *arguments], cwd=output_directory, capture_output=True, check=True
        )
    return f"ark:{output_directory}/feats.ark", f"ark:{output_directory}/ivectors.ark"
