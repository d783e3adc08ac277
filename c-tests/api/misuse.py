"""usage: misuse.py [FUNCTION...]

Calls each exported function correctly, and then with one argument wrong at a time, in every way that
its type allows. valid.py says how to call it correctly; a new function fails here until that works.
"""

import ctypes as c
import mmap
import os
import re
import signal
import sys
import traceback

from binding import (
    FUNCTIONS,
    ITEMS,
    base,
    c_type,
    constant,
    handle_count,
    invoke,
    is_growable,
    is_pointer,
    kind,
    last_error,
)
from valid import EXPECTED_FAILURES, POISON, World

OK, INVALID_HANDLE, INTERNAL = map(constant, ["OK", "ERROR_INVALID_HANDLE", "ERROR_INTERNAL"])

# What a misuse must lead to. Whatever it is, it is no crash, no internal error and no leak.
BAD_HANDLE, REFUSAL, NO_CHANGE, ANYTHING = "INVALID_HANDLE", "a refusal", "the usual result", "no crash"


def replace(value):
    return lambda world, old: value


def set_field(name, value):
    def change(world, old):
        setattr(old[0] if isinstance(old, c.Array) else old, name, value)
        return old

    return change


def lengthen(tail):
    def change(world, old):
        c.memset(c.addressof(old) + old.struct_size, tail, 8)
        old.struct_size += 8
        return old

    return change


def allows_null(doc):
    return re.search(r"\b([Nn]ull|optional)\b", doc)


def bad_handles(type_name):
    handle = base(type_name)
    yield "stale", lambda world: world.destroyed(handle)
    yield "of another kind", lambda world: world.other_than(handle)
    yield "a pointer to memory", lambda world: c.addressof(world.memory())


def bad_numbers(variable):
    number = c_type(variable.type)
    if variable.name.startswith("reserved"):
        if not issubclass(number, c.Array):
            yield 1, REFUSAL
    elif re.search(r"flags|mask|access|sites", variable.name) and number is c.c_uint32:
        yield 1 << 31, REFUSAL
    elif kind(variable.type) == "alias" and variable.type != "gpurdma_status":
        yield from [(12345, REFUSAL), (-7, REFUSAL)]
    elif variable.name == "timeout_ms":
        yield -2, REFUSAL if number is c.c_int64 else ANYTHING
    elif number in (c.c_float, c.c_double):
        yield from [(float("nan"), ANYTHING), (float("-inf"), ANYTHING)]
    elif number is not c.c_bool and issubclass(number, c._SimpleCData):
        top = 1 << (8 * c.sizeof(number) - 1)
        yield -1, ANYTHING
        if c.sizeof(number) == 8:
            yield from [(top, ANYTHING), (top - 1, ANYTHING), (top >> 1, ANYTHING)]


def misuses_of_struct(parameter):
    is_input = parameter.type.startswith("const")
    is_ours = base(parameter.type) == "gpurdma_completion"  # the library made it, and it is only looked at
    if is_growable(parameter.type):
        yield "has no struct_size", set_field("struct_size", 0), REFUSAL
        yield "has a wild struct_size", set_field("struct_size", 1 << 40), REFUSAL
        yield "is from an older header", set_field("struct_size", 8), ANYTHING
        yield "is from a newer header", lengthen(0), NO_CHANGE
        yield "sets a newer field", lengthen(1), REFUSAL if is_input else NO_CHANGE
    for field in ITEMS[base(parameter.type)].members if is_input else []:
        if kind(field.type) == "handle":
            for what, make in bad_handles(field.type):
                change = lambda world, old, f=field, make=make: set_field(f.name, make(world))(world, old)
                yield f"has {field.name} {what}", change, ANYTHING
        elif field.name != "struct_size" and not is_pointer(field.type):
            for value, outcome in bad_numbers(field):
                # A mask or an opcode may say that the field is not in use.
                is_always_read = field.name.startswith(("reserved", "flags")) and not is_ours
                yield (
                    f"has {field.name} {value}",
                    set_field(field.name, value),
                    outcome if is_always_read else ANYTHING,
                )


def misuses(function, parameter):
    """What is wrong, how to get that from the right value, and the outcome."""
    stars = parameter.type.count("*")
    null_outcome = (
        ANYTHING
        if allows_null(function.doc) or parameter.name in ("request", "posted", "missing", "forbidden")
        else REFUSAL
    )
    if kind(parameter.type) == "handle" and stars == 1:
        if function.name.endswith("_destroy"):
            yield "is null", replace(None), NO_CHANGE
        else:
            yield "is null", replace(None), ANYTHING if allows_null(function.doc) else BAD_HANDLE
        for what, make in bad_handles(parameter.type):
            yield f"is {what}", lambda world, old, make=make: make(world), BAD_HANDLE
    elif kind(parameter.type) == "handle" and "*const *" in parameter.type:
        yield "is null", replace(None), null_outcome
        for what, make in bad_handles(parameter.type):
            yield (
                f"holds one {what}",
                lambda world, old, make=make: type(old)(make(world), *old[1:]),
                BAD_HANDLE,
            )
    elif is_pointer(parameter.type):
        is_options = is_growable(parameter.type) and parameter.type.startswith("const")
        if parameter.name != "user_data":
            yield "is null", replace(None), ANYTHING if is_options else null_outcome
        if kind(parameter.type) == "struct" and stars == 1:
            yield from misuses_of_struct(parameter)
    elif kind(parameter.type) != "struct":
        for value, outcome in bad_numbers(parameter):
            yield f"is {value}", replace(value), outcome


def attempt(function, parameter=None, change=None):
    """Makes one call among fresh objects. Gives its status, its message and what else went wrong."""
    faults = []
    with World() as world:
        arguments = world.arguments(function.name)
        if parameter:
            arguments[parameter.name] = change(world, arguments[parameter.name])
        invoke("gpurdma_version_check", [999, 0])
        earlier_message = last_error()
        status, message = world.call_with(function.name, arguments), last_error()
        if status != OK and message == earlier_message:
            faults.append("left no message")
        outputs = [arguments[name] for name in world.handle_outputs(function.name)]
        # An array of outputs whose length is wrong cannot be cleared.
        has_length = not parameter or parameter.name != "count"
        if status != OK and has_length and any(output and output[0] == POISON for output in outputs):
            faults.append("did not null its output")
    if handle_count():
        faults.append("leaked a handle")
    return status, message if status != OK else "success", faults


def check(function, progress):
    usual, usual_message, faults = attempt(function)
    expected = EXPECTED_FAILURES.get(function.name.removeprefix("gpurdma_"), ["OK"])
    if faults or usual not in map(constant, expected):
        yield f"the correct call gave: {usual_message} {faults}"
        return
    # Without the hardware, the call may fail before it looks at the other arguments.
    is_unreachable = usual in (INVALID_HANDLE, constant("ERROR_UNSUPPORTED"))
    for parameter in function.members:
        for what, change, outcome in misuses(function, parameter):
            progress.value = f"{parameter.name} {what}".encode()
            status, message, faults = attempt(function, parameter, change)
            is_right = {
                BAD_HANDLE: status == INVALID_HANDLE,
                REFUSAL: status != OK and (message != usual_message or is_unreachable),
                NO_CHANGE: status == usual,
                ANYTHING: True,
            }[outcome]
            if status == INTERNAL or not is_right:
                faults.append(f"should give {outcome}, but gave: {message}")
            yield from (f"when {parameter.name} {what}, it {fault}" for fault in faults)
            if "leaked a handle" in faults:
                return


def check_in_child(function):
    """In a process of its own, so that a crash or a hang names its cause."""
    progress = (c.c_char * 256).from_buffer(mmap.mmap(-1, 256))
    if not (child := os.fork()):
        signal.alarm(120)
        try:
            faults = list(check(function, progress))
        except Exception:  # noqa: BLE001
            faults = [traceback.format_exc()]
        print("".join(f"{function.name}: {fault}\n" for fault in faults), end="", flush=True)
        os._exit(bool(faults))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code < 0:
        print(f"{function.name}: when {progress.value.decode()}: {signal.strsignal(-code)}", flush=True)
    return code == 0


wrong = [name for name in sys.argv[1:] or FUNCTIONS if not check_in_child(FUNCTIONS[name])]
print(f"{len(wrong)} of {len(sys.argv[1:] or FUNCTIONS)} functions are wrong")
sys.exit(bool(wrong))
