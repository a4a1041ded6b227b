"""The host's view of a struct that a kernel declares.

A struct is written once, in CUDA C++. Its data members are read from there into a ctypes
Structure, and each kernel that takes it is compiled with assertions that both agree on the layout.
"""

import ctypes
import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

Struct = Any  # a subclass of ctypes.Structure, whose fields a type checker cannot know

SCALARS: dict[str, Any] = {
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "float": ctypes.c_float,
    "TensorMap": ctypes.c_uint64 * 16,
}
# One line at the struct's own indentation, such as `const u8* rows[WORLD];` or `int a, b;`.
_MEMBERS = re.compile(r"^  (?:const )?(\w+)(\*?) (\w[\w, \[\]]*);", re.MULTILINE)


def declared_struct(header: Path, name: str, known: Mapping[str, Any] | None = None) -> Struct:
    """`name` may have a namespace. `known` has its arrays' lengths, and other headers' structs."""
    return _parse(header, name, tuple((known or {}).items()))


@functools.cache
def _parse(header: Path, name: str, known: tuple[tuple[str, Any], ...]) -> Struct:
    namespace, separator, own = name.rpartition("::")
    definition = rf"^struct (?:alignas\(\d+\) )?{own} {{$(.*?)^}};"
    (body,) = re.findall(definition, header.read_text(), re.MULTILINE | re.DOTALL)
    fields = []
    for element, pointer, members in _MEMBERS.findall(body):
        for member in members.split(", "):
            kind = ctypes.c_void_p if pointer else (SCALARS | dict(known)).get(element)
            kind = kind or _parse(header, namespace + separator + element, known)
            field, *lengths = re.findall(r"\w+", member)
            for length in reversed(lengths):
                kind = kind * int(dict(known).get(length, length))
            fields.append((field, kind))
    return structure(name, fields)


def structure(name: str, fields: list[tuple[str, Any]]) -> Struct:
    # With no slots, a keyword or an attribute that names no field is an error.
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def layout_assertions(struct: Struct) -> Iterator[str]:
    name = struct.__name__
    yield f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});"
    for field, kind in struct._fields_:
        place = getattr(struct, field)
        yield (
            f"static_assert(OFFSET_OF({name}, {field}) == {place.offset} && "
            f"sizeof({name}::{field}) == {place.size});"
        )
        while issubclass(kind, ctypes.Array):
            kind = kind._type_
        if issubclass(kind, ctypes.Structure):
            yield from layout_assertions(kind)
