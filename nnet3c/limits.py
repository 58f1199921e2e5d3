"""Upper bounds on the size of input. All are far above real models; see docs/limits.md."""

from dataclasses import dataclass

from nnet3c.errors import Error


@dataclass(frozen=True, slots=True)
class Limit:
    description: str
    maximum: int

    def check(self, value: int) -> int:
        """Returns `value`, or raises an Error if its magnitude exceeds `maximum`."""
        if abs(value) > self.maximum:
            raise Error(
                f"{self.description} is {value:,}, beyond the limit of {self.maximum:,}.",
                "Use a smaller value. The limits are listed in docs/limits.md.",
            )
        return value


class Quota:
    """A running total of work or memory, checked against `limit` before each step."""

    def __init__(self, limit: Limit) -> None:
        self._limit = limit
        self._total = 0

    def consume(self, amount: int) -> None:
        self._total = self._limit.check(self._total + amount)


MAX_NESTING_DEPTH = Limit("The depth of nesting", 100)
MAX_TIME_OFFSET = Limit("A time offset", 10_000)
MAX_X_INDEX_COUNT = Limit("The number of x indexes at which one node is read", 256)
MAX_CONTEXT_FRAMES = Limit("The context in frames", 10_000)
MAX_MODULUS = Limit("The modulus", 1_000)
MAX_CHUNK_FRAMES = Limit("The chunk size", 10_000)
MAX_WHOLE_UTTERANCE_FRAMES = Limit(
    "With unbounded context in mode 'whole', the frame count", 10_000
)
MAX_DIM = Limit("A dimension", 131_072)
MAX_OPERAND_COUNT = Limit("The number of operands of one layer", 1_024)
MAX_WINDOW_FRAMES = Limit("The number of frames that a statistics window reads", 4_096)
MAX_RANDOM_WEIGHT_COUNT = Limit("The number of random weights in a config", 200_000_000)
MAX_SHARED_WEIGHT_COUNT = Limit("The number of weights in repeated uses of components", 100_000_000)
MAX_EXPANDED_SIZE = Limit(
    "The number of indexes and constants that the layers expand to", 20_000_000
)
MAX_ROW_VALUE_COUNT = Limit("The number of values that one layer computes for one row", 100_000_000)
MAX_READ_COUNT = Limit("The number of node inputs and optional-input conditions", 50_000)
MAX_ANALYSIS_STEPS = Limit("The number of steps in the dependency analysis", 2_000_000_000)
MAX_INSTRUCTION_COUNT = Limit("The number of instructions in the program", 250_000)
MAX_ADVISOR_FLOATS = Limit("The memory to time one stream, in floats,", 10_000_000)
MAX_UNPACKED_BYTES = Limit(
    "The unpacked size in bytes, besides 16 times the archive's size,", 100_000_000
)
MAX_TIMELINE_SIZE = Limit(
    "The number of timeline entries (reads times frames) before the loop", 100_000_000
)
MAX_ADDRESS_COUNT = Limit("The number of rows that the program addresses", 50_000_000)
MAX_STREAM_FLOATS = Limit("The memory for one stream, in floats,", 500_000_000)
MAX_THREAD_COUNT = Limit("The number of threads", 1_024)
MAX_BATCH_CAPACITY = Limit("The capacity of a batch", 1_000_000)
MAX_STRIDE = Limit("The number of input frames for one row", 2_048)
MAX_DECLARED_LENGTH = Limit("The fixed length of the time axis", 100_000_000)
MAX_TENSOR_RANK = Limit("The number of axes", 12)
MAX_SHAPE_ELEMENT_COUNT = Limit("The number of sizes in one tensor", 64)
MAX_PATCH_VALUE_COUNT = Limit("The number of values in the windows of one row", 20_000_000)
MAX_LOADED_WEIGHT_COUNT = Limit(
    "The number of weights in the file and its external data", 1_000_000_000
)
MAX_COMPUTED_VALUE_COUNT = Limit(
    "The number of values that loading computes, besides 16 per weight,", 50_000_000
)
MAX_INLINED_BYTES = Limit("The size of the model's functions once inlined, in bytes,", 100_000_000)
