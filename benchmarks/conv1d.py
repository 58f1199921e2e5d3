"""conv1d on one core, against PyTorch. It needs torch.

Usage: python -m benchmarks.conv1d
"""

from functools import partial

import numpy as np
import torch
from torch.nn import functional, grad

import nnet3c
from benchmarks import timing
from benchmarks.timing import print_row

# Batch, frames, channels in and out, kernel, stride, dilation.
SHAPES = ((1, 100, 40, 64, 3, 1, 1), (16, 1000, 256, 256, 3, 1, 2), (8, 16000, 80, 512, 5, 2, 1))
FRAMES_PER_CHUNK = 8


def create_steps(batch_size, frame_count, input_dim, output_dim, kernel_size, stride, dilation):
    """Returns a (PyTorch, nnet3c) pair of callables per operation, in PyTorch's layouts."""
    rng = np.random.default_rng(0)
    x, weights = (
        rng.standard_normal(shape, np.float32)
        for shape in ((batch_size, input_dim, frame_count), (output_dim, input_dim, kernel_size))
    )
    options = {"stride": stride, "dilation": dilation}
    nnet3c_options = {**options, "weight_layout": "oik"}
    torch_x, torch_weights = torch.from_numpy(x), torch.from_numpy(weights)
    y = functional.conv1d(torch_x, torch_weights, **options)

    def run_torch_backward():
        grad.conv1d_input(x.shape, torch_weights, y, **options)
        grad.conv1d_weight(torch_x, weights.shape, y, **options)

    stream = nnet3c.compile(nnet3c.conv1d(weights, **nnet3c_options), FRAMES_PER_CHUNK).stream()
    window = torch_x[
        :1, :, : FRAMES_PER_CHUNK - stride + (kernel_size - 1) * dilation + 1
    ].contiguous()
    return {
        "chunk": (
            partial(functional.conv1d, window, torch_weights, **options),
            partial(stream.push, x[0, :, :FRAMES_PER_CHUNK].T.copy()),
        ),
        "forward": (
            partial(functional.conv1d, torch_x, torch_weights, **options),
            partial(nnet3c.conv1d_forward, x, weights, None, "ncw", **nnet3c_options),
        ),
        "backward": (
            run_torch_backward,
            partial(nnet3c.conv1d_backward, x, weights, y.numpy(), "ncw", **nnet3c_options),
        ),
    }


def main() -> None:
    torch.set_num_threads(1)
    print("Milliseconds for PyTorch / for nnet3c.\n")
    columns = f"A stream's {FRAMES_PER_CHUNK} frames", "conv1d_forward", "conv1d_backward"
    print_row("Batch x frames, channels, kernel", *columns, header=True)
    for shape in SHAPES:
        cells = []
        for pair in create_steps(*shape).values():
            torch_ms, nnet3c_ms = (1e3 * timing.measure_median_seconds(step, 0.3) for step in pair)
            cells.append(f"{torch_ms:.3g} / {nnet3c_ms:.3g}")
        print_row("{} x {}, {} to {}, {} (stride {}, dilation {})".format(*shape), *cells)


if __name__ == "__main__":
    with timing.pin_to_one_core():
        main()
