"""The C header of an exported model."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import cast

import numpy as np

from stretto.codegen.cpu import Cpu
from stretto.exporting.results import MEANINGS
from stretto.graph.names import Names
from stretto.runtime.program import Program
from stretto.signature import TensorInfo, format_shape

LONGEST_NAME = 48

HEADER = """\
/* A model exported by Stretto for {triple}.
{features}
 * Link {name}.o with -lm -pthread. */
#ifndef {macro}_H
#define {macro}_H

#include <stdint.h>

#ifndef STRETTO_RESULTS
#define STRETTO_RESULTS
enum {{
{results}
}};

static inline const char *stretto_message(int result) {{
    switch (result) {{
{messages}
    default: return "unknown result";
    }}
}}
#endif

/* Tensors are dense and row-major. COUNT is the number of elements. */
{tensors}

#ifdef __cplusplus
extern "C" {{
#endif

typedef struct {prefix}_instance {prefix}_instance;

/* Reads {name}.weights and starts threads. With 0 threads it takes one for each core, and at most {threads}.
 * On failure, *model is null. */
int {prefix}_create(const char *weights_path, int threads, {prefix}_instance **model);

/* An instance serves one call at a time, from any thread. No output may overlap another tensor. */
int {prefix}_run(
{parameters});

/* Joins the threads and frees everything. The model may be null. */
int {prefix}_destroy({prefix}_instance *model);

#ifdef __cplusplus
}}
#endif
#endif
"""


def identifier(text: str) -> str:
    """The part of a C name that stands for any text."""
    return "_".join(re.findall("[a-z0-9]+", text.lower()))[:LONGEST_NAME].rstrip("_")


def element_count(info: TensorInfo) -> int:
    return math.prod(cast(Sequence[int], info.shape))


def header(name: str, prefix: str, program: Program, cpu: Cpu, threads: int) -> str:
    tensors = [*_labelled("in", program.inputs), *_labelled("out", program.outputs)]
    parameters = [f"{prefix}_instance *model"]
    parameters += [f"{'const ' * label.startswith('in')}{_c_type(info)} *{label}" for label, info in tensors]
    features = ", ".join(feature for feature in cpu.architecture.bits if cpu.has(feature))
    return HEADER.format(
        name=name,
        prefix=prefix,
        macro=prefix.upper(),
        triple=cpu.architecture.triple,
        features=textwrap.fill(f"The processor needs: {features}.", 116, initial_indent=" * ", subsequent_indent=" * "),
        threads=threads,
        results=",\n".join(f"    STRETTO_{result.name} = {result.value}" for result in MEANINGS),
        messages="\n".join(f'    case STRETTO_{result.name}: return "{text}";' for result, text in MEANINGS.items()),
        tensors="\n".join(_macros(prefix, label, info, program.defaults) for label, info in tensors),
        parameters=",\n".join(f"    {parameter}" for parameter in parameters),
    )


def _labelled(side: str, tensors: Sequence[TensorInfo]) -> Iterator[tuple[str, TensorInfo]]:
    names = Names()
    return ((names.fresh(identifier(f"{side} {info.name}")), info) for info in tensors)


def _macros(prefix: str, label: str, info: TensorInfo, optional: Collection[str]) -> str:
    stem = f"{prefix}_{label}".upper()
    default = ", or null for its default value" if label.startswith("in") and info.name in optional else ""
    return (
        f"/* {label}: {np.dtype(info.dtype).name} {format_shape(info.shape or ())}{default} */\n"
        f"#define {stem}_NAME {_string(info.name)}\n"
        f"#define {stem}_COUNT {element_count(info)}"
    )


def _c_type(info: TensorInfo) -> str:
    """Types that C lacks, such as float16, are passed as their bits."""
    dtype = np.dtype(info.dtype)
    if dtype in (np.float32, np.float64):
        return "float" if dtype == np.float32 else "double"
    return f"{'u' * (dtype.kind != 'i')}int{8 * dtype.itemsize}_t" if dtype.itemsize <= 8 else "void"


def _string(text: str) -> str:
    """Any byte that could end the literal, or start an escape or a trigraph, is written in octal."""
    data = text.encode(errors="replace")
    return '"' + re.sub(rb"[^\w ./:+-]", lambda match: b"\\%03o" % ord(match[0]), data).decode() + '"'
