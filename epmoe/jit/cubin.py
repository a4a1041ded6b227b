"""What a cubin, an ELF file, records about its kernels."""

import struct
from collections.abc import Iterator

_SIZED = 4  # the format of an attribute whose value follows it
_STACK_SIZE = 0x12  # EIATTR_MIN_STACK_SIZE


def _section(cubin: bytes, name: bytes) -> bytes:
    table, step, count, names_index = struct.unpack_from("<40xQ10x3H", cubin)
    headers = [struct.unpack_from("<I20x2Q", cubin, table + step * i) for i in range(count)]
    names = headers[names_index][1]
    (content,) = (
        cubin[start : start + size]
        for label, start, size in headers
        if cubin.startswith(name + b"\0", names + label)
    )
    return content


def _attributes(info: bytes) -> Iterator[tuple[int, bytes]]:
    while info:
        form, kind, size = struct.unpack_from("<BBH", info)
        end = 4 + size * (form == _SIZED)
        yield kind, info[4:end]
        info = info[end:]


def stack_bytes(cubin: bytes) -> int:
    """The most local memory that a thread of any kernel takes. Spilled registers go there."""
    attributes = _attributes(_section(cubin, b".nv.info"))
    return max(struct.unpack("<4xI", value)[0] for kind, value in attributes if kind == _STACK_SIZE)
