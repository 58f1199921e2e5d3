"""Measures the share of the main thread's time that holds the GIL, by sampling.

A timer signal interrupts the thread, and a handler in machine code records `PyGILState_Check()`.
A Python handler could not do so, because it runs only once the thread holds the GIL.
"""

import ctypes
import signal
from collections.abc import Callable

from nnet3c.runtime.backends.native.target import MachineCode, Target

SAMPLE_INTERVAL_SECONDS = 0.0005
_HANDLER_IR = """
define void @record_sample(i32 %signal) {{
  %holds_gil = call i32 inttoptr (i64 {check_address} to ptr)()
  %count = getelementptr i64, ptr inttoptr (i64 {counts_address} to ptr), i32 %holds_gil
  atomicrmw add ptr %count, i64 1 monotonic
  ret void
}}
"""


def sample_gil(function: Callable[[], object]) -> tuple[float, int]:
    """Calls `function`. Returns the share of samples that held the GIL, and the sample count."""
    counts = (ctypes.c_int64 * 2)()
    source = _HANDLER_IR.format(
        check_address=ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p).value,
        counts_address=ctypes.addressof(counts),
    )
    code = MachineCode(Target.from_host(), source)
    ctypes.CDLL(None).signal(signal.SIGALRM, ctypes.c_void_p(code.get_address("record_sample")))
    signal.setitimer(signal.ITIMER_REAL, SAMPLE_INTERVAL_SECONDS, SAMPLE_INTERVAL_SECONDS)
    try:
        function()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # A signal may still be pending.
    return counts[1] / sum(counts), sum(counts)
