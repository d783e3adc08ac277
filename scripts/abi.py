"""usage: python3 scripts/abi.py --check|--update

Holds include/gpurdma.h against c-tests/api/abi.txt, the facts that built programs rely on: signatures,
constants, and the layout of structs. --update adds the new facts. Both fail if one no longer holds.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from lib import c_api

BASELINE = c_api.ROOT / "c-tests" / "api" / "abi.txt"
FREE_TO_CHANGE = {"GPURDMA_VERSION_MINOR", "GPURDMA_VERSION_PATCH"}


def facts(item: c_api.Item) -> Iterator[tuple[str, str | None]]:
    """Each fact's text, and the C expression for the number that ends it."""
    if item.kind in ("function", "callback"):
        yield f"{item.name}({', '.join(member.type for member in item.members)}) -> {item.type}", None
    elif item.kind == "struct":
        if item.members[0].name != "struct_size":
            yield f"{item.name} has size", f"sizeof({item.name})"
        for member in item.members:
            if not member.name.startswith("reserved"):
                yield (
                    f"{item.name}.{member.name} is {member.type} at",
                    f"offsetof({item.name}, {member.name})",
                )
    elif item.kind == "constant":
        if item.name not in FREE_TO_CHANGE:
            yield f"{item.name} =", item.name
    else:
        yield f"{item.name} is {item.type or 'a handle'}", None


def current() -> set[str]:
    statements = [
        f'printf("%s %lld\\n", "{text}", (long long)({number}));' if number else f'puts("{text}");'
        for item in c_api.read()
        for text, number in facts(item)
    ]
    source = "\n".join(
        ["#include <stdio.h>", f'#include "{c_api.HEADER}"', "int main(void) {", *statements, "}"]
    )
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "facts"
        subprocess.run(["cc", "-xc", "-", "-o", program], input=source, text=True, check=True)
        return set(subprocess.check_output([program], text=True).splitlines())


def main() -> None:
    if sys.argv[1:] not in (["--check"], ["--update"]):
        sys.exit(__doc__)
    now = current()
    if broken := set(BASELINE.read_text().splitlines()) - now:
        sys.exit("\n  ".join(["The ABI may only grow, but these no longer hold:", *sorted(broken)]))
    if sys.argv[1] == "--update":
        BASELINE.write_text("".join(f"{fact}\n" for fact in sorted(now)))


if __name__ == "__main__":
    main()
