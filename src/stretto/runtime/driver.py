"""The generated code that runs a job's stages on the pool's threads.

Each thread starts on its own share of a stage's tasks, so that data stays on its core from layer to layer, and
then takes tasks from the far end of the others' shares. A stage ends when its tasks are done, not when all
threads have arrived, so a thread that is asleep or has no core holds nothing up.
"""

from __future__ import annotations

from typing import NamedTuple

from stretto.codegen.control import arguments, call, either, finish, loop, repeat_while, when
from stretto.codegen.cpu import Cpu
from stretto.codegen.function import Function
from stretto.codegen.hardware import denormals_flushed, nanoseconds, wait_while
from stretto.codegen.memory import Pointer, Variable
from stretto.codegen.values import Index, Val, where
from stretto.runtime.abi import LINE_WORDS, Context, Job, Pool, StageRow

SPIN_NANOSECONDS = 1_000_000  # How long an idle worker stays awake.
FROM_THE_END = 1 << 32  # A claims word counts the tasks taken from the start below this, and from the end above.


class Locks(NamedTuple):
    """The imported functions with which a worker sleeps on its lock, and is woken. Waking early does no harm."""

    acquire: str
    release: str


PYTHON_LOCKS = Locks("PyThread_acquire_lock", "PyThread_release_lock")


def driver(cpu: Cpu, locks: Locks = PYTHON_LOCKS) -> Function:
    """``(pool, job, thread)``: thread 0 runs the job and returns its ``FAILED``; any other serves until dismissed."""
    function = Function(cpu, 3)
    with function.writing():
        pool, job, thread = arguments()
        failed = Variable(0)
        with denormals_flushed():
            for leads in either(thread.equals(0)):
                if leads:
                    _lead(Pointer.from_word(pool), Pointer.from_word(job), locks)
                    failed.value = Pointer.from_word(job)[Job.FAILED]
                else:
                    _serve(Pointer.from_word(pool), thread, locks)
        finish(failed.value)
    return function


def dismiss(pool: Pointer, threads: Index, locks: Locks) -> None:
    """Have all workers return from the driver."""
    (pool + Pool.STOPPING).atomic("xchg", 1)
    _wake(pool, threads, locks)


def _wake(pool: Pointer, threads: Index, locks: Locks) -> None:
    (pool + Pool.EPOCH).atomic("add", 1)
    for thread in loop(1, threads):
        worker = pool + Pool.WORKERS + thread * LINE_WORDS
        with when(worker.atomic_load().differs(0)), when(worker.atomic("xchg", 0).differs(0)):
            call(locks.release, worker[1])


def _lead(pool: Pointer, job: Pointer, locks: Locks) -> None:
    threads = job[Job.THREADS]
    for line in loop(job[Job.FIRST] * (threads + 1), job[Job.STOP] * (threads + 1)):
        Pointer.from_word(job[Job.COUNTERS])[line * LINE_WORDS] = 0
    job[Job.FAILED] = 0
    # A caller that finds the pool busy does all of its own tasks.
    has_pool = Variable(False)
    with when(threads > 1):
        has_pool.value = (pool + Pool.BUSY).atomic("xchg", 1).equals(0)
    with when(has_pool.value):
        (pool + Pool.JOB).atomic("xchg", job.word())
        _wake(pool, threads, locks)
    _work(job, 0)
    with when(has_pool.value):
        (pool + Pool.JOB).atomic("xchg", 0)
        wait_while(lambda: (pool + Pool.INSIDE).atomic_load().differs(0))
        (pool + Pool.BUSY).atomic("xchg", 0)


def _serve(pool: Pointer, thread: Val, locks: Locks) -> None:
    worker = pool + Pool.WORKERS + thread * LINE_WORDS
    seen, deadline = Variable(0), Variable(0)

    def is_idle() -> Val:
        return (pool + Pool.EPOCH).atomic_load().equals(seen.value)

    with repeat_while(lambda: (pool + Pool.STOPPING).atomic_load().equals(0)):
        wait_while(lambda: is_idle() & (nanoseconds() < deadline.value))
        with when(is_idle()):
            worker.atomic("xchg", 1)
            # If a job came meanwhile, whoever clears the flag first decides whether the lock is released.
            must_sleep = Variable(is_idle())
            with when(~must_sleep.value):
                must_sleep.value = worker.atomic("xchg", 0).equals(0)
            with when(must_sleep.value):
                call(locks.acquire, worker[1], 1)
            deadline.value = nanoseconds() + SPIN_NANOSECONDS
        seen.value = (pool + Pool.EPOCH).atomic_load()
        (pool + Pool.INSIDE).atomic("add", 1)
        job = Pointer.from_word((pool + Pool.JOB).atomic_load())
        with when(job.word().differs(0)), when(thread < job[Job.THREADS]):
            _work(job, thread)
            deadline.value = nanoseconds() + SPIN_NANOSECONDS
        (pool + Pool.INSIDE).atomic("add", -1)


def _work(job: Pointer, thread: Index) -> None:
    context = Pointer.from_word(job[Job.CONTEXTS]) + thread * Context.WORDS
    lines, stop, clock = job[Job.THREADS] + 1, job[Job.STOP], job[Job.CLOCK]

    def note_time(stage: Index) -> None:
        if isinstance(thread, int):
            with when(clock.differs(0)):
                Pointer.from_word(clock)[stage] = nanoseconds()

    for stage in loop(job[Job.FIRST], stop):
        note_time(stage)
        row = Pointer.from_word(job[Job.STAGES]) + stage * StageRow.WORDS
        finished = Pointer.from_word(job[Job.COUNTERS]) + stage * lines * LINE_WORDS
        (finished + (lines + 1 + thread) * LINE_WORDS).prefetch(level=1, write=True)
        tasks, threads = row[StageRow.TASKS], row[StageRow.THREADS]
        context[Context.MEMO] = -1
        turn, known = Variable(0), Variable(0)
        with repeat_while(lambda: (turn.value < threads) & (thread < threads) & (known.value < tasks)):
            owner = (turn.value + thread) % threads
            first, last = ((tasks * t + threads - 1) // threads for t in (owner, owner + 1))
            claims = finished + (1 + owner) * LINE_WORDS
            done, left = Variable(0), Variable(last - first)
            with repeat_while(lambda: left.value > 0):
                taken = claims.atomic("add", where(owner.equals(thread), 1, FROM_THE_END))
                from_start, from_end = taken % FROM_THE_END, taken // FROM_THE_END
                left.value = last - first - from_start - from_end - 1
                with when(left.value >= 0):
                    task = where(owner.equals(thread), first + from_start, last - 1 - from_end)
                    status = call(row[StageRow.FUNCTION], row[StageRow.OBJECT], task, context.word())
                    with when(status.differs(0), likely=False), when(job[Job.FAILED].equals(0)):
                        job[Job.FAILED] = stage + 1
                    done.value += 1
            with when(done.value > 0):
                known.value = finished.atomic("add", done.value) + done.value
            turn.value += 1
        wait_while(lambda: finished.atomic_load() < tasks)
    note_time(stop)
