"""Random networks, and a naive float64 evaluator that applies Kaldi's rules one row at a time.

The evaluator shares no code with the compiler: descriptors are tuples, and components are
implemented independently. Only the weights, the chunk size and the context come from nnet3c.
"""

import sys
from functools import cache

import numpy as np

from tests.helpers import format_layer, parse_network

sys.setrecursionlimit(20_000)


def format_descriptor(descriptor):
    return (
        f"{descriptor[0]}({', '.join(map(format_descriptor, descriptor[1:]))})"
        if isinstance(descriptor, tuple)
        else str(descriptor)
    )


class RandomNetwork:
    """Nodes are (kind, options, terms, dim), or ("range", source, offset, dim)."""

    def __init__(self, seed, optional_future=False):
        self.rng = np.random.default_rng(seed)
        self.optional_future = optional_future
        self.dim = self.choose_one(3, 6, 18, 36)
        self.nodes = {}
        self.sources = ["input"]
        self.has_ivector = self.rng.random() < 0.4
        for index in range(self.choose_one(1, 2, 3, 4, 5)):
            self.choose_one(
                self.add_dense_layer,
                self.add_dense_layer,
                self.add_dim_range_layer,
                self.add_recurrent_layer,
                self.add_lstm_layer,
                self.add_convolution_layer,
                self.add_pooling_layer,
            )(f"n{index}")
        self.output_terms = [self.sources[-1]] + [
            self.create_term() for _ in range(self.choose_one(0, 0, 1, 2))
        ]
        self.network = parse_network(self.format_config(), seed)

    def choose_one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def create_read(self, min_offset=-4, max_offset=3):
        source = self.choose_one(self.sources[-1], *self.sources)
        return self.choose_one(
            source, ("Offset", source, int(self.rng.integers(min_offset, max_offset + 1)))
        )

    def create_optional_term(self):
        """Without `optional_future`, only the past of a required read is optional."""
        required = self.create_read()

        def create_optional_read():
            if not self.optional_future:
                return ("Offset", required, -self.choose_one(1, 2, 5, 11))
            return self.choose_one(
                self.create_read(-9, 6),
                ("ReplaceIndex", self.create_read(), "t", self.choose_one(-2, 1, 7)),
            )

        forms = (
            ("IfDefined", create_optional_read()),
            ("IfDefined", ("Sum", create_optional_read(), create_optional_read())),
            ("Failover", create_optional_read(), required),
        )
        terms = [("Sum", required, form) for form in forms]
        if self.optional_future:
            terms += forms[:2]
        return self.choose_one(*terms)

    def create_term(self):
        return self.choose_one(
            self.create_read,
            self.create_read,
            self.create_read,
            lambda: ("Scale", self.choose_one(-0.5, 0.66, 2), self.create_read()),
            lambda: ("Sum", self.create_read(), self.create_read()),
            lambda: ("Sum", self.create_read(), ("Const", 0.25, self.dim)),
            lambda: (
                "Offset",
                ("Round", self.create_read(), self.choose_one(2, 3)),
                self.choose_one(-1, 0, 1),
            ),
            lambda: ("Switch", self.create_read(), self.create_read()),
            *[self.create_optional_term] * 3,
        )()

    def add_node(self, name, kind, terms, dim=None, is_readable=True, **options):
        self.nodes[name] = kind, options, terms, dim or self.dim
        if is_readable:
            self.sources.append(name)

    def add_affine(self, name, terms, dim, is_readable=True):
        kind = self.choose_one("Affine", "Affine", "Linear")
        self.add_node(
            name, kind, terms, dim, is_readable, input_dim=len(terms) * self.dim, output_dim=dim
        )

    def add_activation(self, name, terms, term_count=1):
        kind = self.choose_one(
            "Tanh", "RectifiedLinear", "BatchNorm", "NoOp", "LogSoftmax", "Dropout", "Sigmoid"
        )
        options = {"dropout_proportion": 0.25} if kind == "Dropout" else {}
        self.add_node(
            name,
            kind,
            terms,
            term_count * self.dim,
            term_count == 1,
            dim_=term_count * self.dim,
            **options,
        )

    def add_dense_layer(self, name):
        terms = [self.create_read()] + [self.create_term() for _ in range(self.choose_one(0, 1, 2))]
        if self.has_ivector and self.rng.random() < 0.6:
            terms += ["input", ("ReplaceIndex", "ivector", "t", 0)]
        if self.rng.random() < 0.3:
            offsets = self.choose_one((-1, 0), (0, 3), (-1, 0, 1), (-3, 0, 3), (2, -2))
            sizes = {"input_dim": len(terms) * self.dim, "output_dim": self.dim}
            self.add_node(name, "Tdnn", terms, time_offsets=offsets, **sizes)
        else:
            self.add_affine(name, terms, self.dim)
        for index in range(self.choose_one(0, 1, 2)):
            self.add_activation(f"{name}.{index}", [self.sources[-1]])

    def add_dim_range_layer(self, name):
        self.add_activation(name, [self.create_read(), self.create_term()], term_count=2)
        self.nodes[f"{name}.part"] = "range", name, self.choose_one(0, 1, self.dim), self.dim
        self.sources.append(f"{name}.part")

    def add_recurrent_layer(self, name):
        future_offsets = [2] if self.optional_future else []
        delay = self.choose_one(-1, -2, -3, -7, *future_offsets)
        feedback = ("Offset", f"{name}.state", delay)
        tap = self.create_read()
        self.add_affine(
            name,
            [tap, self.choose_one(("IfDefined", feedback), ("Failover", feedback, tap))],
            self.dim,
        )
        self.add_node(f"{name}.state", "Tanh", [name], dim_=self.dim)

    def add_lstm_layer(self, name):
        delay = self.choose_one(-1, -3)
        cell_state, hidden_state = (
            ("IfDefined", ("Offset", f"{name}.{suffix}", delay)) for suffix in "cm"
        )
        self.add_affine(
            f"{name}.gates", [self.create_read(), hidden_state], 4 * self.dim, is_readable=False
        )
        self.add_node(
            name,
            "LstmNonlinearity",
            [f"{name}.gates", cell_state],
            2 * self.dim,
            False,
            cell_dim=self.dim,
        )
        self.nodes[f"{name}.c"] = "range", name, 0, self.dim
        self.nodes[f"{name}.m"] = "range", name, self.dim, self.dim
        self.sources.append(f"{name}.m")

    def add_convolution_layer(self, name):
        filter_count = self.dim // 3
        self.add_node(
            name,
            "TimeHeightConvolution",
            [self.choose_one(self.create_read(), ("Sum", self.create_read(), self.create_term()))],
            num_filters_in=filter_count,
            num_filters_out=filter_count,
            height_in=3,
            height_out=3,
            height_offsets=(-1, 0, 1),
            time_offsets=(-1, 0, 1),
            required_time_offsets=self.choose_one((0,), (-1, 0))
            if self.optional_future
            else (-1, 0, 1),
        )
        self.add_activation(f"{name}.after", [name])

    def add_pooling_layer(self, name):
        if not self.optional_future:
            return self.add_dense_layer(name)
        period, dim = self.choose_one(1, 2, 3), self.dim
        options = {"input_dim": dim, "output_period": period, "include_variance": "false"}
        self.add_node(
            f"{name}.sums", "StatisticsExtraction", [self.create_read()], dim + 1, False, **options
        )
        window = {
            "left_context": period * self.choose_one(1, 4),
            "right_context": period * self.choose_one(0, 2),
        }
        self.add_node(
            f"{name}.mean",
            "StatisticsPooling",
            [f"{name}.sums"],
            dim,
            False,
            input_dim=dim + 1,
            input_period=period,
            **window,
        )
        return self.add_affine(name, [self.create_read(), ("Round", f"{name}.mean", period)], dim)

    def format_config(self):
        inputs = ["input", "ivector"] if self.has_ivector else ["input"]
        lines = [f"input-node name={name} dim={self.dim}\n" for name in inputs]
        for name, (kind, options, terms, dim) in self.nodes.items():
            if kind == "range":
                lines.append(
                    f"dim-range-node name={name} input-node={options} "
                    f"dim-offset={terms} dim={dim}\n"
                )
                continue
            option_text = " ".join(
                f"{key.strip('_').replace('_', '-')}={','.join(map(str, np.atleast_1d(value)))}"
                for key, value in options.items()
            )
            lines.append(
                format_layer(name, kind, option_text, format_descriptor(("Append", *terms)))
            )
        output = format_descriptor(("Append", *self.output_terms))
        return "".join(lines) + f"output-node name=output input={output}\n"

    def evaluate(self, model, frames, ivectors, whole=False):
        """Returns the expected output of `model` for `frames`, with one row of `ivectors` per
        chunk.

        With `whole`, all frames are available from the first chunk on.
        """
        chunk_size, subsampling_factor = model.frames_per_chunk, model.frame_subsampling_factor
        evaluator = NaiveEvaluator(
            self, frames, ivectors, chunk_size, model.left_context, model.right_context
        )
        rows = []
        for t in range(0, len(frames), subsampling_factor):
            evaluator.begin_chunk((len(frames) - 1 if whole else t) // chunk_size)
            rows.append(
                np.concatenate(
                    [evaluator.evaluate_descriptor(term, t) for term in self.output_terms]
                )
            )
        return np.array(rows)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


class NaiveEvaluator:
    def __init__(self, random_network, frames, ivectors, chunk_size, left_context, right_context):
        self.random_network = random_network
        self.frames = frames.astype(float)
        self.ivectors = ivectors
        self.chunk_size = chunk_size
        self.left_context = left_context
        self.right_context = right_context
        self.input_end = (
            None  # Never cleared: a value is computed once, in the first chunk that needs it.
        )
        self.evaluate_node, self.evaluate_input = (
            cache(self.evaluate_node),
            cache(self.evaluate_input),
        )

    def begin_chunk(self, chunk):
        end = (chunk + 1) * self.chunk_size + self.right_context
        if self.input_end != end:
            self.input_end = end
            self.computability_cache = {}

    def map_time(self, descriptor, t):
        if descriptor[0] == "ReplaceIndex":
            return t - t % self.chunk_size if descriptor[1] == "ivector" else descriptor[3]
        return t + descriptor[2] if descriptor[0] == "Offset" else t - t % descriptor[2]

    def can_read(self, descriptor, t):
        if isinstance(descriptor, str):
            if (descriptor, t) not in self.computability_cache:
                self.computability_cache[descriptor, t] = abs(t) < 400 and self.can_compute(
                    descriptor, t
                )
            return self.computability_cache[descriptor, t]
        match descriptor[0]:
            case "Const" | "IfDefined":
                return True
            case "Scale":
                return self.can_read(descriptor[2], t)
            case "Sum":
                return all(self.can_read(arg, t) for arg in descriptor[1:])
            case "Failover":
                return self.can_read(descriptor[2], t) or self.can_read(descriptor[1], t)
            case "Switch":
                return self.can_read(descriptor[1 + t % 2], t)
        return self.can_read(descriptor[1], self.map_time(descriptor, t))

    def has_input(self, name, t):
        return all(self.can_read(term, t) for term in self.random_network.nodes[name][2])

    def get_window_times(self, name, t):
        kind, options, _, _ = self.random_network.nodes[name]
        if kind == "StatisticsExtraction":
            start = t - t % options["output_period"]
            times = range(start, start + options["output_period"])
        else:
            period = options["input_period"]
            times = range(t - options["left_context"], t + options["right_context"] + 1, period)
        return [time for time in times if self.has_input(name, time)]

    def can_compute(self, name, t):
        if name == "input":
            return -self.left_context <= t < self.input_end
        if name == "ivector":
            return -self.left_context - self.chunk_size < t < self.input_end
        kind, options, _, _ = self.random_network.nodes[name]
        if kind == "range":
            return self.can_read(options, t)
        if kind.startswith("Statistics"):
            return bool(self.get_window_times(name, t))
        required = options.get("required_time_offsets", options.get("time_offsets", [0]))
        return all(self.has_input(name, t + offset) for offset in required)

    def evaluate_descriptor(self, descriptor, t):
        if isinstance(descriptor, str):
            return self.evaluate_node(descriptor, t)
        match descriptor[0]:
            case "Const":
                return np.full(descriptor[2], descriptor[1])
            case "Scale":
                return descriptor[1] * self.evaluate_descriptor(descriptor[2], t)
            case "Sum":
                return sum(self.evaluate_descriptor(arg, t) for arg in descriptor[1:])
            case "IfDefined":
                return (
                    self.evaluate_descriptor(descriptor[1], t)
                    if self.can_read(descriptor[1], t)
                    else np.zeros(self.random_network.dim)
                )
            case "Failover":
                return self.evaluate_descriptor(
                    descriptor[1] if self.can_read(descriptor[1], t) else descriptor[2], t
                )
            case "Switch":
                return self.evaluate_descriptor(descriptor[1 + t % 2], t)
        return self.evaluate_descriptor(descriptor[1], self.map_time(descriptor, t))

    def evaluate_input(self, name, t):
        return np.concatenate(
            [self.evaluate_descriptor(term, t) for term in self.random_network.nodes[name][2]]
        )

    def evaluate_node(self, name, t):
        assert self.can_read(name, t)
        if name == "input":
            return self.frames[np.clip(t, 0, len(self.frames) - 1)]
        if name == "ivector":
            return self.ivectors[max(0, -((self.right_context - 1 - t) // self.chunk_size) - 1)]
        kind, options, offset, dim = self.random_network.nodes[name]
        if kind == "range":
            return self.evaluate_node(options, t)[offset : offset + dim]
        fields = self.random_network.network.components[name].fields
        if kind.startswith("Statistics"):
            rows = [self.evaluate_input(name, time) for time in self.get_window_times(name, t)]
            total = np.sum(rows, axis=0)
            return (
                np.r_[len(rows), total] if kind == "StatisticsExtraction" else total[1:] / total[0]
            )
        if kind == "Tdnn":
            x = np.concatenate(
                [
                    self.evaluate_input(name, t + time_offset)
                    for time_offset in options["time_offsets"]
                ]
            )
            return fields["LinearParams"] @ x + fields["BiasParams"]
        if kind == "TimeHeightConvolution":
            rows = [
                self.evaluate_input(name, t + time_offset)
                if self.has_input(name, t + time_offset)
                else np.zeros(dim)
                for time_offset in (-1, 0, 1)
            ]
            image = np.pad(np.reshape(rows, (3, 3, -1)), ((0, 0), (1, 1), (0, 0)))
            patches = [image[:, height : height + 3].ravel() for height in range(3)]
            return (patches @ fields["LinearParams"].T + fields["BiasParams"]).ravel()
        return self.apply_component(kind, fields, self.evaluate_input(name, t))

    @staticmethod
    def apply_component(kind, fields, x):
        if kind == "LstmNonlinearity":
            (
                (input_gate, forget_gate, candidate, output_gate, previous_cell),
                (input_peephole, forget_peephole, output_peephole),
            ) = np.split(x, 5), fields["Params"]
            cell = sigmoid(forget_gate + forget_peephole * previous_cell) * previous_cell + sigmoid(
                input_gate + input_peephole * previous_cell
            ) * np.tanh(candidate)
            return np.r_[cell, sigmoid(output_gate + output_peephole * cell) * np.tanh(cell)]
        return {
            "Affine": lambda: fields["LinearParams"] @ x + fields["BiasParams"],
            "Linear": lambda: fields["Params"] @ x,
            "Tanh": lambda: np.tanh(x),
            "Sigmoid": lambda: sigmoid(x),
            "RectifiedLinear": lambda: np.maximum(x, 0),
            "BatchNorm": lambda: (x - fields["StatsMean"]) / np.sqrt(fields["StatsVar"] + 0.001),
            "NoOp": lambda: x,
            "Dropout": lambda: 0.75 * x,
            "LogSoftmax": lambda: x - np.logaddexp.reduce(x),
        }[kind]()
