"""Writes the benchmark networks, at the sizes that Kaldi's recipes use, with random weights.

Usage: python -m support.workloads KALDI_BIN OUT_DIR [NAME ...]
Each network becomes OUT_DIR/NAME.config and OUT_DIR/NAME.raw.
"""

import re
import struct
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np


class Config:
    """Builds a config layer by layer. `last_node` and `dim` describe the last layer added."""

    def __init__(self, ivector_dim: int) -> None:
        self.lines = ["input-node name=input dim=40"]
        self.last_node, self.dim = "input", 40
        self.ivector_dim = ivector_dim
        if ivector_dim:
            self.lines.append(f"input-node name=ivector dim={ivector_dim}")

    def add_component(
        self, name: str, component_type: str, options: str, dim: int, source: str = ""
    ) -> None:
        self.lines.append(f"component name={name} type={component_type}Component {options}")
        self.lines.append(
            f"component-node name={name} component={name} input={source or self.last_node}"
        )
        self.last_node, self.dim = name, dim

    def add_dim_range(self, name: str, node: str, offset: int, dim: int) -> None:
        self.lines.append(
            f"dim-range-node name={name} input-node={node} dim-offset={offset} dim={dim}"
        )

    def add_affine(self, name: str, in_dim: int, dim: int, source: str = "") -> None:
        options = f"input-dim={in_dim} output-dim={dim} bias-stddev=0.1"
        self.add_component(name, "NaturalGradientAffine", options, dim, source)

    def add_relu_norm(self, name: str, block_dim: int = 0) -> None:
        self.add_component(f"{name}.relu", "RectifiedLinear", f"dim={self.dim}", self.dim)
        options = f"dim={self.dim} block-dim={block_dim or self.dim}"
        self.add_component(f"{name}.norm", "BatchNorm", options, self.dim)

    def add_tdnn(
        self, name: str, offsets: tuple[int, ...], dim: int, ivector: bool = False
    ) -> None:
        taps = [f"Offset({self.last_node}, {offset})" for offset in offsets]
        in_dim = self.dim * len(taps)
        if ivector and self.ivector_dim:
            taps.append("ReplaceIndex(ivector, t, 0)")
            in_dim += self.ivector_dim
        self.add_affine(f"{name}.affine", in_dim, dim, f"Append({', '.join(taps)})")
        self.add_relu_norm(name)

    def add_tdnnf(self, name: str, stride: int, dim: int, bottleneck: int) -> None:
        bypass, in_dim = self.last_node, self.dim
        left_offsets, right_offsets = (f"-{stride},0", f"0,{stride}") if stride else ("0", "0")
        options = (
            f"input-dim={in_dim} output-dim={bottleneck} time-offsets={left_offsets} use-bias=false"
        )
        self.add_component(f"{name}.linear", "Tdnn", options, bottleneck)
        options = (
            f"input-dim={bottleneck} output-dim={dim} time-offsets={right_offsets} bias-stddev=0.1"
        )
        self.add_component(f"{name}.affine", "Tdnn", options, dim)
        self.add_relu_norm(name)
        if in_dim == dim:
            source = f"Sum(Scale(0.66, {bypass}), {self.last_node})"
            self.add_component(f"{name}.sum", "NoOp", f"dim={dim}", dim, source)

    def add_convolution(self, name: str, height: int, subsample: int, filters: int) -> None:
        height_out = height // subsample
        options = (
            f"num-filters-in={self.dim // height} num-filters-out={filters} height-in={height} "
            f"height-out={height_out} height-subsample-out={subsample} "
            "height-offsets=-1,0,1 time-offsets=-1,0,1"
        )
        self.add_component(f"{name}.conv", "TimeHeightConvolution", options, filters * height_out)
        self.add_relu_norm(name, filters)

    def add_lstm(self, name: str, cell_dim: int, projection_dim: int) -> None:
        source = f"Append({self.last_node}, IfDefined(Offset({name}.r, -3)))"
        self.add_affine(f"{name}.gates", self.dim + projection_dim, 4 * cell_dim, source)
        source = f"Append({name}.gates, IfDefined(Offset({name}.c, -3)))"
        self.add_component(
            f"{name}.cell", "LstmNonlinearity", f"cell-dim={cell_dim}", 2 * cell_dim, source
        )
        self.add_dim_range(f"{name}.c", f"{name}.cell", 0, cell_dim)
        self.add_dim_range(f"{name}.m", f"{name}.cell", cell_dim, cell_dim)
        self.add_affine(f"{name}.proj", cell_dim, 2 * projection_dim, f"{name}.m")
        self.add_dim_range(f"{name}.r", f"{name}.proj", 0, projection_dim)

    def add_gru(self, name: str, cell_dim: int, projection_dim: int) -> None:
        """Adds a projected GRU, equivalent to Kaldi's fast-pgru-layer."""
        input_node, dim = self.last_node, self.dim
        state = f"IfDefined(Offset({name}.s, -3))"
        for gate, size in (("z", cell_dim), ("r", projection_dim)):
            self.add_affine(
                f"{name}.{gate}.affine",
                dim + projection_dim,
                size,
                f"Append({input_node}, {state})",
            )
            self.add_component(f"{name}.{gate}", "Sigmoid", f"dim={size}", size)
        self.add_affine(f"{name}.hpart", dim, cell_dim, input_node)
        source = (
            f"Append({name}.z, {name}.r, {name}.hpart, IfDefined(Offset({name}.c, -3)), {state})"
        )
        options = f"cell-dim={cell_dim} recurrent-dim={projection_dim}"
        self.add_component(f"{name}.cell", "GruNonlinearity", options, 2 * cell_dim, source)
        self.add_dim_range(f"{name}.c", f"{name}.cell", cell_dim, cell_dim)
        self.add_affine(f"{name}.proj", cell_dim, 2 * projection_dim, f"{name}.c")
        self.add_dim_range(f"{name}.s", f"{name}.proj", 0, projection_dim)

    def add_attention(
        self, name: str, head_count: int, key_dim: int, value_dim: int, left: int, right: int
    ) -> None:
        count = left + 1 + right
        self.add_affine(f"{name}.affine", self.dim, head_count * (2 * key_dim + value_dim + count))
        options = (
            f"num-heads={head_count} key-dim={key_dim} value-dim={value_dim} "
            f"num-left-inputs={left} "
            f"num-right-inputs={right} time-stride=3"
        )
        self.add_component(
            f"{name}.attention", "RestrictedAttention", options, head_count * (value_dim + count)
        )
        self.add_component(f"{name}.relu", "RectifiedLinear", f"dim={self.dim}", self.dim)
        self.add_component(f"{name}.renorm", "Normalize", f"dim={self.dim}", self.dim)

    def add_output_layers(self, small_dim: int, pdf_count: int) -> None:
        big_dim = self.dim
        self.add_component(
            "prefinal.in", "Linear", f"input-dim={big_dim} output-dim={small_dim}", small_dim
        )
        self.add_affine("prefinal.affine", small_dim, big_dim)
        self.add_relu_norm("prefinal")
        self.add_component(
            "prefinal.out", "Linear", f"input-dim={big_dim} output-dim={small_dim}", small_dim
        )
        self.add_affine("output.affine", small_dim, pdf_count)

    def format_text(self) -> str:
        return "\n".join([*self.lines, f"output-node name=output input={self.last_node}", ""])


def create_tdnnf_config(
    layer_count: int, dim: int, bottleneck: int, small_dim: int, pdf_count: int, ivector: int
) -> Config:
    config = Config(ivector)
    config.add_tdnn("tdnn1", (-1, 0, 1), dim, ivector=True)
    for i, stride in enumerate([1, 1, 1, 0] + [3] * (layer_count - 5)):
        config.add_tdnnf(f"tdnnf{i + 2}", stride, dim, bottleneck)
    config.add_output_layers(small_dim, pdf_count)
    return config


def create_recurrent_config(add_cell: Callable[[Config, str, int, int], None], name: str) -> Config:
    config = Config(100)
    config.add_tdnn("tdnn0", (-2, -1, 0, 1, 2), 512, ivector=True)
    for i, stride in enumerate((1, 3, 3)):
        config.add_tdnn(f"tdnn{i}a", (-stride, 0, stride), 512)
        config.add_tdnn(f"tdnn{i}b", (-stride, 0, stride), 512)
        add_cell(config, f"{name}{i}", 512, 128)
    config.add_affine("output.affine", config.dim, 3456)
    return config


def create_cnn_tdnnf_config() -> Config:
    config = Config(0)
    shapes = [(40, 1, 48), (40, 1, 48), (40, 2, 64), (20, 1, 64), (20, 2, 64), (10, 2, 128)]
    for i, shape in enumerate(shapes):
        config.add_convolution(f"cnn{i}", *shape)
    for i, stride in enumerate([0] + [3] * 8):
        config.add_tdnnf(f"tdnnf{i}", stride, 768, 96)
    config.add_output_layers(192, 2328)
    return config


def create_attention_config() -> Config:
    config = Config(100)
    config.add_tdnn("tdnn0", (-1, 0, 1), 512, ivector=True)
    for i, stride in enumerate((1, 1, 3, 3), 1):
        config.add_tdnn(f"tdnn{i}", (-stride, 0, stride), 512)
    config.add_attention("attention", head_count=15, key_dim=40, value_dim=80, left=5, right=2)
    config.add_affine("output.affine", config.dim, 3456)
    config.add_component("output.log-softmax", "LogSoftmax", "dim=3456", 3456)
    return config


NETWORKS = {
    "wake-word": lambda: create_tdnnf_config(20, 80, 20, 30, 18, ivector=0),
    "tdnnf-small": lambda: create_tdnnf_config(15, 768, 64, 64, 2616, ivector=100),
    "tdnnf-large": lambda: create_tdnnf_config(17, 1536, 160, 256, 6024, ivector=100),
    "tdnn-lstm": lambda: create_recurrent_config(Config.add_lstm, "lstm"),
    "cnn-tdnnf": create_cnn_tdnnf_config,
}
# Shapes and layers that were not used to tune the kernels.
UNTUNED_NETWORKS = {
    "tdnnf-odd": lambda: create_tdnnf_config(13, 625, 72, 191, 3001, ivector=100),
    "tdnn-gru": lambda: create_recurrent_config(Config.add_gru, "gru"),
    "tdnn-attention": create_attention_config,
}


def add_batch_norm_statistics(model: bytes) -> bytes:
    """Returns `model` with batch norm statistics that keep activations near 1."""
    rng = np.random.default_rng(0)

    def encode_random_vector(low: float, high: float, dim: int) -> bytes:
        return (
            b"FV \4" + struct.pack("<i", dim) + rng.uniform(low, high, dim).astype("<f4").tobytes()
        )

    def replace_statistics(match: re.Match[bytes]) -> bytes:
        (dim,) = struct.unpack("<i", match[1])
        count = b"<Count> \x08" + struct.pack("<d", 1000)
        mean, variance = encode_random_vector(0.2, 0.6, dim), encode_random_vector(0.6, 1.0, dim)
        return count + b"<StatsMean> " + mean + b"<StatsVar> " + variance

    empty_statistics = rb"<Count> \x08\0{8}<StatsMean> FV \x04(.{4})\0*<StatsVar> FV \x04.{4}\0*"
    return re.sub(empty_statistics, replace_statistics, model, flags=re.DOTALL)


def write_model(kaldi: Path, directory: Path, name: str, config: Config) -> Path:
    config_path, model_path = directory / f"{name}.config", directory / f"{name}.raw"
    directory.mkdir(parents=True, exist_ok=True)
    config_path.write_text(config.format_text())
    process = subprocess.run(
        [kaldi / "nnet3-init", config_path, "-"], capture_output=True, check=True
    )
    model_path.write_bytes(add_batch_norm_statistics(process.stdout))
    return model_path


if __name__ == "__main__":
    for name in sys.argv[3:] or NETWORKS:
        print(
            write_model(
                Path(sys.argv[1]), Path(sys.argv[2]), name, (NETWORKS | UNTUNED_NETWORKS)[name]()
            )
        )
