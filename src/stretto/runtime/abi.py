"""The tables of 64-bit words that Python, the driver and the stages share.

A stage is a function ``(object, task index, call context) → status``. Its object lists its operands, two words
each: a root (a buffer's place in the context's table of addresses) and a byte offset.
"""

from enum import IntEnum

LINE_WORDS = 8


class Context(IntEnum):
    """One thread's view of one call."""

    ROOTS = 0
    SYMBOLS = 1
    SCRATCH = 2
    MEMO = 3  # What the thread's scratch holds; the driver resets it to -1 before each stage.
    WORDS = 2 * LINE_WORDS


class StageRow(IntEnum):
    FUNCTION = 0
    OBJECT = 1
    TASKS = 2
    THREADS = 3
    WORDS = 4


class Job(IntEnum):
    """A run of consecutive stages."""

    STAGES = 0
    FIRST = 1
    STOP = 2
    THREADS = 3
    CONTEXTS = 4
    COUNTERS = 5  # For each stage, a line that counts finished tasks, then a line of claims for each thread.
    CLOCK = 6  # Null, or where to note the nanosecond at which each stage starts and the last one ends.
    FAILED = 7  # One more than the number of the first stage that returned a status.
    WORDS = LINE_WORDS


class Pool(IntEnum):
    BUSY = 0
    JOB = LINE_WORDS
    EPOCH = LINE_WORDS + 1
    STOPPING = LINE_WORDS + 2
    INSIDE = 2 * LINE_WORDS  # Workers that may be reading the job.
    WORKERS = 3 * LINE_WORDS  # A line for each thread: whether it sleeps, then its lock.
