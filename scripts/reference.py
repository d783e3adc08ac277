"""Prints docs/reference.md, made from include/gpurdma.h. Run through scripts/header."""

import re
from collections import defaultdict

from lib import c_api

INTRODUCTION = """\
# C API reference

scripts/header makes this page from `include/gpurdma.h`. The [conventions](conventions.md) on errors,
ownership, threads and blocking hold for every call unless its entry says otherwise.
"""


def markdown(text: str) -> str:
    """Escapes what Markdown would take for markup, outside code spans."""
    return re.sub(r"(`[^`]*`)|([*<|])", lambda found: found[1] or f"\\{found[2]}", text)


def table(heading: str, rows: list[tuple[str, str, str]]) -> str:
    lines = [f"| `{name}` | `{middle}` | {' '.join(markdown(doc).split())} |" for name, middle, doc in rows]
    return "\n".join([heading, "|---|---|---|", *lines, ""])


def entry(item: c_api.Item) -> str:
    if item.kind == "struct":
        body = table("| Field | Type | Meaning |", [(m.name, m.type, m.doc) for m in item.members])
    else:
        parameters = ", ".join(part.strip() for part in item.code.replace("struct ", "").split(","))
        code = parameters if len(parameters) <= 100 else parameters.replace(", ", ",\n    ")
        body = f"```c fragment\n{item.code if item.kind == 'handle' else code}\n```\n"
    return f"### {item.name}\n\n{body}\n{markdown(item.doc)}\n"


def main() -> None:
    topics: defaultdict[str, list[c_api.Item]] = defaultdict(list)
    items = c_api.read()
    for item in items:
        if item.kind != "constant":
            topics[item.name.split("_")[1]].append(item)
    print(INTRODUCTION)
    print(" ·\n".join(f"[{topic}](#{topic})" for topic in [*sorted(topics), "constants"]), end="\n\n")
    for topic, members in sorted(topics.items()):
        print(f"## {topic}\n", *map(entry, members), sep="\n")
    constants = [(item.name, item.type, item.doc) for item in items if item.kind == "constant"]
    print("## constants\n", table("| Name | Value | Meaning |", constants), sep="\n", end="")


if __name__ == "__main__":
    main()
