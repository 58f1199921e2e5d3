"""The TDNN-F, in PyTorch and as a Kaldi config."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from recipe.augment import MEL_BIN_COUNT
from recipe.words import PHONES

SUBSAMPLING_FACTOR = 3
CEPSTRUM_DIM = 18
HIDDEN_DIM = 256
BOTTLENECK_DIM = 64
BYPASS_SCALE = 0.75
SPLICE_OFFSETS = range(-3, 4)
STRIDES = (1, 1, 1, 1, 2, 2, 2, 2)
"""The time stride of each factorised layer, in output rows."""
CONTEXT = SPLICE_OFFSETS[-1] + SUBSAMPLING_FACTOR * sum(STRIDES)


class HiddenLayer(nn.Module):
    def __init__(self, input_dim: int) -> None:
        super().__init__()
        self.affine = nn.Linear(input_dim, HIDDEN_DIM)
        self.norm = nn.BatchNorm1d(HIDDEN_DIM, eps=1e-3, momentum=0.02, affine=False)

    def forward(self, rows: Tensor) -> Tensor:
        return self.norm(self.affine(rows).relu().flatten(0, 1)).unflatten(0, rows.shape[:2])


class Tdnnf(nn.Module):
    def __init__(self, sample_frames: Tensor) -> None:
        """The cepstra are normalised with the mean and deviation over `sample_frames`."""
        super().__init__()
        angles = (
            torch.outer(torch.arange(CEPSTRUM_DIM), torch.arange(MEL_BIN_COUNT) + 0.5)
            * torch.pi
            / MEL_BIN_COUNT
        )
        deviation, mean = torch.std_mean(sample_frames.relu() @ angles.cos().T, 0)
        self.dct_matrix = angles.cos() / deviation[:, None]
        self.dct_bias = -mean / deviation
        self.input_layer = HiddenLayer(len(SPLICE_OFFSETS) * CEPSTRUM_DIM)
        self.linears = nn.ModuleList(
            nn.Linear(HIDDEN_DIM, 2 * BOTTLENECK_DIM, False) for _ in STRIDES
        )
        self.layers = nn.ModuleList(HiddenLayer(2 * BOTTLENECK_DIM) for _ in STRIDES)
        self.output = nn.Linear(HIDDEN_DIM, 2 * len(PHONES))

    def forward(self, features: Tensor) -> Tensor:
        # The ReLU floors the log energies of digital silence at the lowest training noise level.
        cepstra = features.relu() @ self.dct_matrix.T + self.dct_bias
        with torch.autocast("cpu", torch.bfloat16):
            rows = self.input_layer(
                cepstra.unfold(1, len(SPLICE_OFFSETS), SUBSAMPLING_FACTOR).mT.flatten(2)
            )
            for stride, linear, layer in zip(STRIDES, self.linears, self.layers):
                left_tap, right_tap = linear(rows).chunk(2, 2)
                bottleneck = left_tap[:, :-stride] + right_tap[:, stride:]
                branch = layer(torch.cat([bottleneck[:, :-stride], bottleneck[:, stride:]], 2))
                rows = branch.add(rows[:, stride:-stride], alpha=BYPASS_SCALE)
            return self.output(rows).float()

    def write_config(self, path: Path) -> None:
        """Writes a config for nnet3-init to `path`, and its matrices to the same directory."""
        lines = [f"input-node name=input dim={MEL_BIN_COUNT}"]

        def add_component(name: str, source: str, component_type: str, options: str) -> str:
            lines.append(f"component name={name} type={component_type}Component {options}")
            lines.append(f"component-node name={name} component={name} input={source}")
            return name

        def add_linear_component(
            name: str, source: str, component_type: str, *columns: Tensor
        ) -> str:
            matrix = torch.column_stack(columns).detach().numpy()
            np.savetxt(
                path.with_name(f"{name}.mat"), matrix, "%.9g", header="[", footer="]", comments=""
            )
            return add_component(name, source, component_type, f"matrix={name}.mat")

        def format_splice(source: str, offsets: object) -> str:
            return f"Append({', '.join(f'Offset({source}, {offset})' for offset in offsets)})"

        def add_hidden_layer(name: str, source: str, layer: HiddenLayer) -> str:
            node = add_linear_component(
                f"{name}.affine", source, "NaturalGradientAffine", *layer.affine.parameters()
            )
            node = add_component(f"{name}.relu", node, "RectifiedLinear", f"dim={HIDDEN_DIM}")
            return add_component(
                f"{name}.batchnorm", node, "BatchNorm", f"dim={HIDDEN_DIM} epsilon={layer.norm.eps}"
            )

        node = add_component("floor", "input", "RectifiedLinear", f"dim={MEL_BIN_COUNT}")
        node = add_linear_component("cepstra", node, "FixedAffine", self.dct_matrix, self.dct_bias)
        node = add_hidden_layer("tdnn1", format_splice(node, SPLICE_OFFSETS), self.input_layer)
        for layer_index, (stride, linear, layer) in enumerate(
            zip(STRIDES, self.linears, self.layers), 2
        ):
            name, offset = f"tdnnf{layer_index}", SUBSAMPLING_FACTOR * stride
            taps = linear.weight.chunk(2)
            bottleneck = add_linear_component(
                f"{name}.linear", format_splice(node, (-offset, 0)), "Linear", *taps
            )
            branch = add_hidden_layer(name, format_splice(bottleneck, (0, offset)), layer)
            node = add_component(
                f"{name}.sum",
                f"Sum(Scale({BYPASS_SCALE}, {node}), {branch})",
                "NoOp",
                f"dim={HIDDEN_DIM}",
            )
        node = add_linear_component(
            "output.affine", node, "NaturalGradientAffine", *self.output.parameters()
        )
        path.write_text("\n".join([*lines, f"output-node name=output input={node}\n"]))
