"""Networks for the CUDA tests."""

from tests.helpers import format_layer, parse_network

SHAPES = [(68, 8, 8), (65, 3, 6), (5, 1, 1)]
"""Arguments for `create_every_kernel_network`, and then a chunk size."""


def _format_lstm(sources, dim, cell_dim):
    """Its output is the node `m`."""
    sizes = f"input-dim={dim + cell_dim} output-dim={4 * cell_dim}"
    gates = format_layer("gates", "Affine", sizes, f"Append({sources}, IfDefined(Offset(m, -2)))")
    state = "Append(gates, IfDefined(Offset(c, -2)))"
    halves = (
        f"dim-range-node name={name} input-node=lstm dim-offset={start} dim={cell_dim}\n"
        for name, start in (("c", 0), ("m", cell_dim))
    )
    return (
        gates
        + format_layer("lstm", "LstmNonlinearity", f"cell-dim={cell_dim}", state)
        + "".join(halves)
    )


def create_small_lstm():
    sources = "Offset(input, -9), Offset(input, 2), ReplaceIndex(ivector, t, 0)"
    inputs = "input-node name=input dim=8\ninput-node name=ivector dim=4\n"
    return parse_network(f"{inputs}{_format_lstm(sources, 20, 6)}output-node name=output input=m\n")


def create_every_kernel_network(wide_dim, narrow_dim):
    """Every primitive and function, a ring, and each distribution of work over threads.

    Multiples of 4 give 16-byte accesses.
    """
    conv = f"num-filters-in=4 num-filters-out={narrow_dim} height-in=4 height-out=4"
    attention = "num-heads=2 key-dim=5 value-dim=17 num-left-inputs=2 num-right-inputs=1"
    lower_layers = [
        ("mix", "Permute", f"column-map={','.join(map(str, range(15, -1, -1)))}", "input"),
        ("soft", "Tanh", "dim=16", "mix"),
        (
            "conv",
            "TimeHeightConvolution",
            f"{conv} time-offsets=-1,1 height-offsets=-1,0,1",
            "soft",
        ),
        ("relu", "RectifiedLinear", f"dim={4 * narrow_dim}", "conv"),
        (
            "down",
            "Tdnn",
            f"input-dim={4 * narrow_dim} output-dim={wide_dim} time-offsets=-19,0",
            "relu",
        ),
        ("bend", "Sigmoid", f"dim={wide_dim}", "down"),
        ("up", "Tdnn", f"input-dim={wide_dim} output-dim={wide_dim} time-offsets=0,1", "bend"),
        ("norm", "Normalize", f"dim={wide_dim}", "Sum(up, Scale(0.66, down))"),
    ]
    upper_layers = [
        ("heads", "Affine", f"input-dim={narrow_dim} output-dim=62", "m"),
        ("attend", "RestrictedAttention", attention, "heads"),
        ("sum", "SumBlock", "input-dim=42 output-dim=14", "attend"),
        ("wide", "Affine", f"input-dim=14 output-dim={16 * wide_dim}", "sum"),
        ("scores", "LogSoftmax", f"dim={16 * wide_dim}", "wide"),
        ("last", "Affine", f"input-dim={16 * wide_dim} output-dim={narrow_dim}", "scores"),
    ]
    layers = "".join(
        format_layer(*arguments) for arguments in lower_layers + upper_layers
    ) + _format_lstm("norm", wide_dim, narrow_dim)
    output = "output-node name=output input=Append(last, up, m)\n"
    return parse_network(f"input-node name=input dim=16\n{layers}{output}")
