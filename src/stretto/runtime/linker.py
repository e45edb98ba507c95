"""From ELF object files to addresses.

LLVM has a linker, but importing it takes longer than all the rest of a cached load, and it never gives back all of a
library's memory. Generated code needs little: it refers to its own constants and calls a few C functions.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from stretto import system
from stretto.codegen.cpu import LINE

X86_64, AARCH64 = 62, 183
SYMBOL_TABLE, RELOCATIONS, ALLOCATED = 2, 4, 2
JUMPS = {
    X86_64: bytes.fromhex("ff2502000000cccc"),  # jmp [rip + 2]
    AARCH64: struct.pack("<II", 0x58000050, 0xD61F0200),  # ldr x16, 8; br x16
}
"""Code that jumps to the address after it. A call instruction cannot reach a library by itself."""
RELATIVE_32 = (2, 4, 261)  # R_X86_64_PC32, R_X86_64_PLT32, R_AARCH64_PREL32
ARM_PAGE, ARM_BRANCHES = 275, (282, 283)
ARM_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # Additions, then loads of 1 to 16 bytes.


class Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Linked:
    """Object files in executable memory, for as long as this object lives. ``addresses`` has each one's ``entry``."""

    def __init__(self, objects: Sequence[bytes]) -> None:
        image = bytearray()
        entries = [_append_object(image, code) for code in objects]
        self._pages = system.executable_copy(image)
        self.addresses = [self._pages.ctypes.data + entry for entry in entries]


def _append_object(image: bytearray, code: bytes) -> int:
    """Returns the offset of the entry. The image must come to lie at the start of a page."""

    def content(section: Section) -> bytes:
        return code[section.offset : section.offset + section.size]

    machine, table, count = struct.unpack_from("<18xH20xQ12xH", code)
    sections = [Section(*struct.unpack_from("<IIQQQQIIQQ", code, table + 64 * index)) for index in range(count)]
    starts = {
        i: _append(image, content(s), max(s.alignment, LINE)) for i, s in enumerate(sections) if s.flags & ALLOCATED
    }
    (symbols,) = (section for section in sections if section.kind == SYMBOL_TABLE)
    names, places = content(sections[symbols.link]), []
    for name_start, home, value in struct.iter_unpack("<I2xHQ8x", content(symbols)):
        name = names[name_start : names.index(0, name_start)].decode()
        if name and not home:
            places.append(_append(image, JUMPS[machine] + struct.pack("<Q", system.function_address(name)), 16))
        else:
            places.append(starts.get(home, 0) + value)
        if name == "entry":
            entry = places[-1]
    for section in sections:
        if section.kind == RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content(section)):
                place = starts[section.info] + offset
                (word,) = struct.unpack_from("<I", image, place)
                struct.pack_into("<I", image, place, _relocated(word, kind, place, places[symbol] + addend))
    return entry


def _append(image: bytearray, data: bytes, alignment: int) -> int:
    image += bytes(-len(image) % alignment) + data
    return len(image) - len(data)


def _relocated(word: int, kind: int, place: int, target: int) -> int:
    if kind in RELATIVE_32:
        return (target - place) & 0xFFFFFFFF
    if kind in ARM_BRANCHES:
        return word | (target - place) >> 2 & 0x3FFFFFF
    if kind == ARM_PAGE:
        pages = (target >> 12) - (place >> 12)
        return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    if kind in ARM_OFFSET_SHIFTS:
        return word | (target & 0xFFF) >> ARM_OFFSET_SHIFTS[kind] << 10
    raise NotImplementedError(f"generated code has a relocation of type {kind}")
