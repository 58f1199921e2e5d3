"""Random conv1d arguments, with a float64 reference."""

import numpy as np

from tests.helpers import create_noise


class Conv1dCase:
    """A random combination of all the options. `x` is NWC and `weights` is KIO."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        kernel_size, self.stride, self.dilation = (
            int(count) for count in rng.integers(1, (7, 5, 5))
        )
        span = (kernel_size - 1) * self.dilation + 1
        frame_count, batch_size, input_dim, output_dim = rng.integers(
            (span, 1, 1, 1), (span + 120, 4, 20, 40)
        )
        pair = tuple(rng.integers(0, span + 3, 2).tolist())
        self.padding = ["valid", "same", "causal", pair][seed % 4]
        total = max(0, (-(-frame_count // self.stride) - 1) * self.stride + span - frame_count)
        same_padding = total // 2, total - total // 2
        self.sides = [(0, 0), same_padding, (span - 1, 0), pair][seed % 4]
        self.x = create_noise(seed, batch_size, frame_count, input_dim)
        self.weights = create_noise(seed + 1, kernel_size, input_dim, output_dim)
        self.bias = create_noise(seed + 2, output_dim) if rng.random() < 0.7 else None
        self.data_layout = str(rng.choice(["nwc", "ncw"]))
        self.weight_layout = str(rng.choice(["kio", "oik", "oki"]))
        self.options = self.stride, self.dilation, self.padding, self.weight_layout

    def to_data_layout(self, nwc):
        return np.einsum(f"nwc->{self.data_layout}", nwc)

    def to_weight_layout(self, kio):
        return np.einsum(f"kio->{self.weight_layout}", kio)

    def compute_expected(self, x):
        padded_x = np.pad(x.astype(np.float64), (self.sides, (0, 0)))
        span = (len(self.weights) - 1) * self.dilation + 1
        starts = range(0, len(padded_x) - span + 1, self.stride)
        rows = [np.tensordot(padded_x[t : t + span : self.dilation], self.weights) for t in starts]
        y = np.reshape(rows, (-1, self.weights.shape[2]))
        return y if self.bias is None else y + self.bias
