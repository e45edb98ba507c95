"""Builds and runs C programs that call exported models, here or under qemu."""

import math
import platform
import shutil
import subprocess

import numpy as np
import pytest

ARM = "aarch64-linux-gnu"
FEATURE_SETS = ((), ("dotprod",), ("i8mm",), ("fp16",), ("dotprod", "i8mm", "fp16", "lse"))
STRICT = ["-std=c99", "-D_DEFAULT_SOURCE", "-Wall", "-Wextra", "-Werror", "-pedantic"]
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
needs_qemu = pytest.mark.skipif(
    platform.machine() != "x86_64" or not all(map(shutil.which, ["qemu-aarch64", f"{ARM}-gcc"])),
    reason="needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross",
)

# Each tensor ends at a page that cannot be touched, and has poisoned bytes before it.
CALLER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#include "NAME.h"

static const size_t sizes[] = {SIZES};
enum { COUNT = sizeof sizes / sizeof *sizes, GUARD = 256 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(int count, char **words) {
    void *t[COUNT];
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    stretto_NAME_instance *model;
    int result = stretto_NAME_create("NAME.weights", THREADS, &model);
    if (result) return result;
    for (int i = 0; i < COUNT; i++) {
        size_t length = (sizes[i] / page + 2) * page;
        char *block = mmap(0, length + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        memset(block, 0xFF, length);
        mprotect(block + length, page, PROT_NONE);
        t[i] = block + length - sizes[i];
        if (i < INPUTS && fread(t[i], 1, sizes[i], stdin) != sizes[i]) return 100;
    }
    for (int runs = count > 1 ? atoi(words[1]) : 1; runs--;) {
        double start = now();
        result = stretto_NAME_run(model, ARGUMENTS);
        fprintf(stderr, "%.9f\\n", now() - start);
    }
    for (int i = 0; i < COUNT; i++) {
        for (int back = 1; back <= GUARD; back++)
            if (((unsigned char *)t[i])[-back] != 0xFF) return 101;
        if (i >= INPUTS) fwrite(t[i], 1, sizes[i], stdout);
    }
    return stretto_NAME_destroy(model) ? 102 : result;
}
"""


def emulated_processor(features):
    """One of qemu's that has these features and, where there is one, no others."""
    return "max" if "i8mm" in features else "cortex-a76" if features else "cortex-a53"


def link(folder, source, target=None):
    """With every object file in the folder."""
    (folder / "main.c").write_text(source)
    objects = [path.name for path in folder.glob("*.o")]
    command = [f"{target}-gcc" if target == ARM else "cc", *STRICT, "main.c", *objects, "-lm", "-pthread", "-o", "main"]
    built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert not built.returncode and not built.stderr, built.stderr


def execute(folder, emulated=None, data=b"", arguments=()):
    """``emulated`` names one of qemu's Arm processors."""
    emulator = ["qemu-aarch64", "-L", f"/usr/{ARM}", "-cpu", emulated] if emulated else []
    return subprocess.run([*emulator, "./main", *arguments], cwd=folder, input=data, capture_output=True)


def link_caller(folder, name, inputs, outputs, target=None, threads=2):
    """A program that runs the model from its standard input to its standard output; ``outputs`` are examples. It runs
    as often as its argument says, and gives the seconds of each run as its error output."""
    words = {
        "SIZES": ", ".join(str(array.nbytes) for array in (*inputs, *outputs)),
        "ARGUMENTS": ", ".join(f"t[{i}]" for i in range(len(inputs) + len(outputs))),
        "INPUTS": len(inputs),
        "THREADS": threads,
        "NAME": name,
    }
    source = CALLER
    for word, text in words.items():
        source = source.replace(word, str(text))
    link(folder, source, target)


def call(folder, inputs, outputs, emulated=None):
    """The results of ``link_caller``'s program."""
    done = execute(folder, emulated, b"".join(array.tobytes() for array in inputs))
    assert done.returncode == 0, (done.returncode, done.stderr)
    starts = np.cumsum([0, *(array.nbytes for array in outputs)])
    return [
        np.frombuffer(done.stdout, like.dtype, math.prod(like.shape), start).reshape(like.shape)
        for like, start in zip(outputs, starts)
    ]


def outputs_from_c(exported, feed, expected, target=None, features=(), threads=2):
    """Like ``Model.run``, for a feed in the order of the inputs."""
    folder, inputs, outputs = exported.header.parent, [*feed.values()], [*expected.values()]
    link_caller(folder, exported.header.stem, inputs, outputs, target, threads)
    return dict(zip(expected, call(folder, inputs, outputs, emulated_processor(features) if target == ARM else None)))
