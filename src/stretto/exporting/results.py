"""What the functions of an exported model return."""

from enum import IntEnum


class Result(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    WRONG_PROCESSOR = 2
    NO_WEIGHTS = 3
    WRONG_WEIGHTS = 4
    NO_MEMORY = 5
    NO_THREADS = 6
    BUSY = 7
    BAD_INPUT = 8


MEANINGS = {
    Result.OK: "success",
    Result.BAD_ARGUMENT: "a pointer is null, an output overlaps another tensor, or the thread count is out of range",
    Result.WRONG_PROCESSOR: "this processor lacks a feature that the model was exported for",
    Result.NO_WEIGHTS: "the weights file cannot be opened",
    Result.WRONG_WEIGHTS: "the weights file is truncated, damaged, or from another export",
    Result.NO_MEMORY: "out of memory",
    Result.NO_THREADS: "a thread cannot be started",
    Result.BUSY: "another thread is running this instance",
    Result.BAD_INPUT: "an input has a value that the model cannot take, such as an index out of range",
}
