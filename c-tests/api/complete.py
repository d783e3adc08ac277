"""No export escapes the C++ header or the rules for comments, and the manual keeps up with the source."""

import re
import sys

from lib import c_api

ITEMS = c_api.read()
FUNCTIONS = [item for item in ITEMS if item.kind == "function"]


def cpp():
    code = "".join(path.read_text() for path in (c_api.ROOT / "include").rglob("*.hpp"))
    used = set(re.findall(r"\bgpurdma_\w+", re.sub(r"//.*", "", code)))
    return [f"no C++ header calls {function.name}" for function in FUNCTIONS if function.name not in used]


def comments():
    statuses = {item.name.removeprefix("GPURDMA_ERROR_") for item in ITEMS if "_ERROR_" in item.name}
    names = {item.name for item in ITEMS}
    faults = [f"{item.name} has no comment" for item in ITEMS if not item.doc]
    for item in ITEMS:
        text = " ".join([item.doc, *(member.doc for member in item.members)])
        for name in set(re.findall(r"\b(gpurdma_\w+)\(\)", text)) - names:
            faults.append(f"{item.name} refers to {name}(), which does not exist")
    for function in FUNCTIONS:
        errors = function.doc.partition("Errors:")[2]
        can_fail = function.type == "gpurdma_status" and not re.search(r"[Nn]ever \w+ or fails", function.doc)
        if can_fail and not (
            statuses & set(re.findall(r"\w+", errors))
            or re.search("gpurdma_|as (for )?that|those of", errors)
        ):
            faults.append(f"{function.name} does not list its errors")
    return faults


def rust():
    return re.sub(r"\\\n\s*", "", "".join(path.read_text() for path in (c_api.ROOT / "src").rglob("*.rs")))


def messages():
    source, page = rust(), (c_api.ROOT / "docs" / "troubleshooting.md").read_text()
    quoted = re.findall(r"(?m)^\| `([^`]*)` \|", page)
    assert quoted
    pattern = lambda text: r'\{[^"]*?\}'.join(map(re.escape, text.split("…")))
    return [f"no message says {text!r}" for text in quoted if not re.search(pattern(text), source)]


def environment():
    variables = set(re.findall(r'"(GPURDMA_[A-Z0-9_]+)"', rust())) - {item.name for item in ITEMS}
    page = (c_api.ROOT / "docs" / "environment.md").read_text()
    assert "GPURDMA_DEVICE" in variables
    return [f"docs/environment.md lacks {name}" for name in sorted(variables) if f"`{name}`" not in page]


assert FUNCTIONS
CHECKS = {check.__name__: check for check in (cpp, comments, messages, environment)}
sys.exit("\n".join(CHECKS[sys.argv[1]]()) or 0)
