"""Compiles a Network and three requests to a looped Program. The compiler executes nothing."""

from nnet3c.compiler.context import Context, get_context
from nnet3c.compiler.looped import compile_looped
from nnet3c.compiler.passes import PASSES
from nnet3c.compiler.program import Program
from nnet3c.compiler.requests import (
    ComputationRequest,
    create_looped_requests,
    create_looped_requests_simple,
    get_chunk_size,
    modify_ivector_period,
)
from nnet3c.compiler.verifier import ProgramError, check_program

__all__ = [
    "PASSES",
    "ComputationRequest",
    "Context",
    "Program",
    "ProgramError",
    "check_program",
    "compile_looped",
    "create_looped_requests",
    "create_looped_requests_simple",
    "get_chunk_size",
    "get_context",
    "modify_ivector_period",
]
