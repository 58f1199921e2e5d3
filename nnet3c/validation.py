"""Validation of integer and array arguments."""

import operator

import numpy as np

from nnet3c import limits
from nnet3c.arrays import Floats
from nnet3c.errors import Error


def validate_integer(name: str, value: int, minimum: int, limit: limits.Limit | None = None) -> int:
    """Returns `value` as an int, after checking it against `minimum` and `limit`."""
    if not isinstance(value, int | np.integer) or value < minimum:
        raise Error(f"{name} is {value!r}; expected an integer of at least {minimum}.")
    return limit.check(operator.index(value)) if limit else operator.index(value)


def to_numeric_array(value: object, argument_name: str) -> Floats:
    """Converts `value` to a NumPy array of integers or floats. Errors cite `argument_name`."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise Error(
            f"{argument_name} is ragged; expected a rectangular array of real numbers."
        ) from None
    except TypeError:
        cause = f"{argument_name} is a {type(value).__name__}; expected an array in host memory."
        remedy = 'Pass a NumPy array. With backend="cuda", frames may be one CuPy array.'
        raise Error(cause, remedy) from None
    except RuntimeError as error:  # As from a PyTorch tensor that requires a gradient.
        raise Error(f"{argument_name} cannot be converted to an array.", str(error)) from None
    if array.dtype.kind not in "fiu":
        raise Error(
            f"{argument_name} has the type {array.dtype}; expected an array of real numbers."
        )
    return array
