"""How to call each function correctly. Most arguments follow from their types; the rest are listed."""

import ctypes as c
import tempfile

from binding import (
    FUNCTIONS,
    array,
    base,
    constant,
    invoke,
    is_pointer,
    kind,
    last_error,
    struct,
)

POISON = 0xDEAD0
DOES_NOTHING = c.cast(c.CDLL(None).sched_yield, c.c_void_p).value

# By the name or the type of a parameter.
USUAL = {
    "gpurdma_dtype": constant("F32"),
    "gpurdma_loan_kind": constant("LOAN_MUTABLE"),
    "gpurdma_log_level": constant("LOG_ERROR"),
    "gpurdma_pool": constant("POOL_DEVICE"),
    "gpurdma_side": constant("SIDE_DEVICE"),
    "gpurdma_reduction": constant("REDUCE_SUM"),
    "gpurdma_status": constant("ERROR_IO"),
    "weight": 1,
    "bytes": 16,
    "timeout_ms": 20_000,
    "capacity": 64,
    "count": 1,
    "axis_count": 1,
    "rank": 1,
    "left_rank": 1,
    "right_rank": 1,
    "step": 1,
    "stop": 4,
    "high": 1,
    "deviation": 1,
}

# Where the maker of a handle is not its gpurdma_*_create.
MAKERS = {
    "archive": "archive_open",
    "group": "group_join",
    "request": "group_barrier",
    "tensor": "op_parameter",
}

# Where a correct call cannot succeed on every machine.
EXPECTED_FAILURES = {
    "stream_wrap": ["OK", "ERROR_INVALID_ARGUMENT"],
    "error_set": ["ERROR_IO"],
    "scope_fail": ["ERROR_CALLBACK"],
}


def after(*steps, **arguments):
    """These arguments, once those functions have been called."""

    def prepare(world):
        for step in steps:
            world.call(step)
        return arguments

    return prepare


@c.CFUNCTYPE(c.c_int32, c.c_void_p, c.POINTER(c.c_void_p), c.c_size_t, c.c_void_p, c.POINTER(c.c_void_p))
def identity(_scope, inputs, count, _user_data, output):
    output[0] = inputs[0] if count else None
    return 0


@c.CFUNCTYPE(c.c_int32, c.c_void_p, c.c_void_p, c.c_size_t, c.c_void_p)
def gather_alone(_user_data, own, size, everyone):
    c.memmove(everyone, own, size)
    return 0


def impatient_group(world):
    """A send without its receive is among the misuses, and should not take five minutes."""
    return {"group": world.made_by("group_join", options=struct("gpurdma_group_options", timeout_ms=300))}


def text(world, value):
    world.kept.append(c.create_string_buffer(value))
    return array("void *", c.addressof(world.kept[-1]))


def saved(world):
    keys = text(world, b"name")
    world.kept.append(keys)
    both = dict.fromkeys(["metadata_keys", "metadata_values"], c.addressof(keys))
    options = struct("gpurdma_archive_save_options", metadata_count=1, **both)
    return {"path": f"{world.folder()}/file".encode(), "names": keys, "options": options}


def on_device(world):
    """Four floats on the device."""
    return world.call("tensor_begin_write")["data"][0]


def imported(export):
    return lambda world: {"managed": world.call(export)["managed"][0]}


SPECIAL = {
    "archive_open": lambda w: {"path": w.call("archive_save")["path"]},
    "archive_save": saved,
    "group_create": lambda w: {
        "bootstrap": struct("gpurdma_bootstrap", size=1, all_gather=c.cast(gather_alone, c.c_void_p))
    },
    "group_former_rank": after(rank=0),
    "group_receive": impatient_group,
    "group_send": impatient_group,
    "window_wait": after("window_put"),
    "op_custom": lambda w: {
        "custom": struct("gpurdma_custom_op", forward=c.cast(identity, c.c_void_p), backward=DOES_NOTHING)
    },
    "op_from_dlpack": imported("tensor_to_dlpack"),
    "op_from_dlpack_legacy": imported("tensor_to_dlpack_legacy"),
    "op_from_memory": lambda w: {"data": on_device(w), "strides": array("int64_t", 1)},
    "op_index_select": lambda w: {"indices": w.made_by("op_zeros", dtype=constant("I64"))},
    "op_parameter": lambda w: {"a": w.made_by("op_ones")},
    "op_squeeze": lambda w: {"a": w.made_by("op_unsqueeze")},
    "scope_keep": lambda w: {"tensor": w.made_by("op_ones")},
    "tensor_item": lambda w: {"tensor": w.made_by("op_sum")},
    "exchange_create": lambda w: {
        "struct_bytes": 8,
        "buffers": array("gpurdma_buffer", struct("gpurdma_buffer", bytes=64)),
        "buffer_count": 1,
    },
    "exchange_adopt": after(device_memory=None),
    "exchange_end_loan": after("exchange_lend"),
    "exchange_lend": after("exchange_to_device"),
    "exchange_to_host": after("exchange_to_device"),
    "exchange_to_host_async": after("exchange_to_device"),
}


class World:
    """One live handle of each kind, made when it is first needed. All are destroyed at the end."""

    def __init__(self):
        self.shared, self.owned, self.kept = {}, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for type_name, handle in reversed(self.owned):
            invoke(f"{type_name}_destroy", [handle])

    def memory(self):
        self.kept.append((c.c_uint64 * 8192)())
        return self.kept[-1]

    def folder(self):
        self.kept.append(tempfile.TemporaryDirectory())
        return self.kept[-1].name

    def made_by(self, short_name, **given):
        self.call(short_name, **given)
        return self.owned[-1][1]

    def fresh(self, type_name):
        short = type_name.removeprefix("gpurdma_")
        return self.made_by(MAKERS.get(short, f"{short}_create"))

    def handle(self, type_name):
        if type_name not in self.shared:
            self.shared[type_name] = self.fresh(type_name)
        return self.shared[type_name]

    def destroyed(self, type_name):
        handle = self.fresh(type_name)
        assert invoke(f"{type_name}_destroy", [handle]) == 0, last_error()
        # A successor, which may take its place in the table.
        self.fresh(type_name)
        return handle

    def other_than(self, type_name):
        return self.handle("gpurdma_stream" if type_name == "gpurdma_context" else "gpurdma_context")

    def usual(self, parameter):
        type_name, stars = parameter.type, parameter.type.count("*")
        if kind(type_name) == "handle":
            if "*const *" in type_name:
                return array("void *", self.handle(base(type_name)))
            return self.handle(base(type_name)) if stars == 1 else array("void *", POISON)
        if kind(type_name) == "callback":
            return DOES_NOTHING
        if base(type_name) == "gpurdma_payload":
            return struct(base(type_name), data=c.addressof(self.memory()), count=4, dtype=constant("F32"))
        if kind(type_name) == "struct" and stars <= 1:
            return struct(base(type_name))
        if parameter.name in ("shape", "left", "right"):
            return array("int64_t", *[4] * 8)
        if is_pointer(type_name):
            return b"name" if type_name == "const char *" else self.memory()
        return USUAL.get(type_name, USUAL.get(parameter.name, 0))

    def arguments(self, name, **given):
        special = SPECIAL.get(name.removeprefix("gpurdma_"), lambda _: {})(self) | given
        members = FUNCTIONS[name].members
        assert special.keys() <= {member.name for member in members}, f"{name} lacks one of {list(special)}"
        return {m.name: special[m.name] if m.name in special else self.usual(m) for m in members}

    @staticmethod
    def handle_outputs(name):
        members = FUNCTIONS[name].members
        return {m.name: base(m.type) for m in members if kind(m.type) == "handle" and m.type.endswith(" **")}

    def call_with(self, name, arguments):
        """Gives the status, and takes over the handles that the call makes."""
        self.kept.append(arguments)
        result, returns = invoke(name, arguments.values()), FUNCTIONS[name].type
        for output, type_name in self.handle_outputs(name).items():
            self.owned += [(type_name, made) for made in arguments[output] or [] if made and made != POISON]
        if kind(returns) == "handle":
            self.owned.append((base(returns), result))
            return 0 if result else invoke("gpurdma_last_status", [])
        return result if returns == "gpurdma_status" and arguments else 0

    def call(self, short_name, **given):
        name = f"gpurdma_{short_name}"
        arguments = self.arguments(name, **given)
        assert self.call_with(name, arguments) == 0, last_error()
        return arguments
