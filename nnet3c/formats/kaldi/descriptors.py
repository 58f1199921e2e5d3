"""Parses the descriptor language."""

import math
import re

from nnet3c import limits
from nnet3c.errors import Error, format_value
from nnet3c.network import descriptors
from nnet3c.network.descriptors import Descriptor
from nnet3c.network.network import require_name

NAME_PATTERN = re.compile(r"[^\W\d][\w.-]*")
_TOKEN = re.compile(r"[(),]|[^\s(),]+")
_SYNTAX_REMEDY = "Check the descriptor's parentheses and commas."

# Each signature is a regular expression over the type codes of the operator's arguments.
_SIGNATURES = {
    "Append": "dd*",
    "Sum": "dd*",
    "Switch": "dd*",
    "Failover": "dd",
    "IfDefined": "d",
    "Offset": "doo?",
    "Round": "dp",
    "ReplaceIndex": "dvo",
    "Scale": "rd",
    "Const": "rn",
}
_TYPE_NAMES = {
    "d": "descriptor",
    "o": "integer",
    "p": "period",
    "n": "dim",
    "r": "number",
    "v": "t|x",
}


def parse_descriptor(text: str) -> Descriptor:
    token_stack = _TOKEN.findall(text)[::-1]
    descriptor = _parse_expression(token_stack, depth=0)
    if token_stack:
        cause = f"{format_value(token_stack[-1])} follows the end of the descriptor."
        raise Error(cause, _SYNTAX_REMEDY)
    return descriptor


def _pop_token(token_stack: list[str]) -> str:
    if not token_stack:
        raise Error("The descriptor ends early.", _SYNTAX_REMEDY)
    return token_stack.pop()


def _parse_expression(token_stack: list[str], depth: int) -> Descriptor:
    limits.MAX_NESTING_DEPTH.check(depth)
    name = _pop_token(token_stack)
    if token_stack[-1:] == ["("]:
        return _parse_call(name, token_stack, depth)
    if not NAME_PATTERN.fullmatch(name):
        raise Error(f"Expected a node name, but found {format_value(name)}.", _SYNTAX_REMEDY)
    return descriptors.NodeName((), name)


def _parse_call(operator: str, token_stack: list[str], depth: int) -> Descriptor:
    """Parses the parenthesised arguments of `operator`."""
    require_name(operator, _SIGNATURES, "descriptor")
    signature = _SIGNATURES[operator]
    expected_codes = signature.rstrip("*?")
    operands: list[Descriptor] = []
    literals: list[float | str] = []
    actual_codes = ""
    while (separator := _pop_token(token_stack)) == ("," if actual_codes else "("):
        type_code = expected_codes[min(len(actual_codes), len(expected_codes) - 1)]
        if type_code == "d":
            operands.append(_parse_expression(token_stack, depth + 1))
        else:
            literals.append(_parse_literal(type_code, _pop_token(token_stack), operator))
        actual_codes += type_code
        limits.MAX_OPERAND_COUNT.check(len(actual_codes))
    if separator != ")":
        cause = f"Expected ',' or ')' in {operator}, but found {format_value(separator)}."
        raise Error(cause, _format_usage(operator))
    if not re.fullmatch(signature, actual_codes):
        maximum = len(expected_codes)
        counts = {"*": f"at least {maximum - 1}", "?": f"{maximum - 1} or {maximum}"}
        expected = counts.get(signature[-1], maximum)
        cause = f"The argument count of {operator} is {len(actual_codes)}; expected {expected}."
        raise Error(cause, _format_usage(operator))
    if operator == "Sum" and len(operands) == 1:  # Kaldi's normal form has no one-argument Sum.
        return operands[0]
    descriptor: Descriptor = getattr(descriptors, operator)(tuple(operands), *literals)
    return descriptor


def _format_usage(operator: str) -> str:
    labels = _TYPE_NAMES | {"*": "...", "?": "which is optional"}
    return f"Write {operator}({', '.join(labels[code] for code in _SIGNATURES[operator])})."


def _parse_literal(type_code: str, token: str, operator: str) -> float | str:
    limit = {"o": limits.MAX_TIME_OFFSET, "p": limits.MAX_MODULUS, "n": limits.MAX_DIM}.get(
        type_code
    )
    try:
        if type_code == "v" and token in ("t", "x"):
            return token
        if type_code == "r" and math.isfinite(float(token)):
            return float(token)
        if limit and (limit.check(int(token)) > 0 or type_code == "o"):
            return int(token)
    except ValueError:
        pass
    cause = f"{format_value(token)} is not a valid {_TYPE_NAMES[type_code]} in {operator}."
    raise Error(cause, _format_usage(operator))
