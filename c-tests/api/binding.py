"""The C API through ctypes, made from the header. Every pointer is a plain address."""

import ctypes as c
import os
import re

from lib import c_api

ITEMS = {item.name: item for item in c_api.read()}
FUNCTIONS = {name: item for name, item in ITEMS.items() if item.kind == "function"}
LIBRARY = c.CDLL(os.environ["GPURDMA_LIBRARY"])
STRUCTS = {}


def constant(name):
    text = ITEMS[name if name in ITEMS else f"GPURDMA_{name}"].type
    text = re.sub(r"GPURDMA_\w+", lambda found: str(constant(found[0])), text)
    text = re.sub(r"UINT(\d+)_MAX", r"(2**\1 - 1)", text).replace("SIZE_MAX", "(2**64 - 1)")
    return eval(re.sub(r"(?<=\d)[uU]?[lL]*\b", "", text))


def base(type_name):
    """The type without const, stars and lengths."""
    return re.sub(r"const|\*|\[.*", "", type_name).strip()


def kind(type_name):
    item = ITEMS.get(base(type_name))
    return item.kind if item else "plain"


def is_pointer(type_name):
    return "*" in type_name or kind(type_name) == "callback"


def is_growable(type_name):
    return kind(type_name) == "struct" and ITEMS[base(type_name)].members[0].name == "struct_size"


def c_type(type_name):
    if array := re.fullmatch(r"(.*?)\[(\w+)\](.*)", type_name):
        return c_type(array[1] + array[3]) * (int(array[2]) if array[2].isdigit() else constant(array[2]))
    if is_pointer(type_name):
        return c.c_void_p
    name = base(type_name)
    if kind(name) == "alias":
        return c_type(ITEMS[name].type)
    if kind(name) == "struct":
        if name not in STRUCTS:
            fields = [(member.name, c_type(member.type)) for member in ITEMS[name].members]
            STRUCTS[name] = type(name, (c.Structure,), {"_fields_": fields})
        return STRUCTS[name]
    return getattr(c, "c_" + re.sub(r"(?<=\d)_t$", "", name))


def struct(name, **fields):
    """A struct, with room behind it for the fields of a later version."""
    value = c_type(name).from_buffer(bytearray(c.sizeof(c_type(name)) + 64))
    if is_growable(name):
        value.struct_size = c.sizeof(value)
    for field, content in fields.items():
        setattr(value, field, content)
    return value


def array(type_name, *values):
    return (c_type(type_name) * len(values))(*values)


def invoke(name, values):
    function = getattr(LIBRARY, name)
    types = [member.type for member in FUNCTIONS[name].members]
    function.argtypes = [c_type(type_name) for type_name in types]
    function.restype = None if FUNCTIONS[name].type == "void" else c_type(FUNCTIONS[name].type)
    by_address = (c.Structure, c.Array, c._SimpleCData)
    return function(
        *(c.addressof(v) if is_pointer(t) and isinstance(v, by_address) else v for t, v in zip(types, values))
    )


def last_error():
    return c.string_at(invoke("gpurdma_last_error", [])).decode()


def handle_count():
    count = c.c_uint64()
    invoke("gpurdma_handle_count", [count])
    return count.value
