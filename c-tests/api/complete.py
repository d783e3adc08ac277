"""No export escapes the C++ header or the rules for comments, and no variable escapes the manual."""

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
            statuses & set(re.findall(r"\w+", errors)) or re.search("gpurdma_|that call", errors)
        ):
            faults.append(f"{function.name} does not list its errors")
    return faults


def environment():
    source = "".join(path.read_text() for path in (c_api.ROOT / "src").rglob("*.rs"))
    variables = set(re.findall(r'"(GPURDMA_[A-Z0-9_]+)"', source)) - {item.name for item in ITEMS}
    page = (c_api.ROOT / "docs" / "environment.md").read_text()
    assert "GPURDMA_DEVICE" in variables
    return [f"docs/environment.md lacks {name}" for name in sorted(variables) if f"`{name}`" not in page]


assert FUNCTIONS
sys.exit("\n".join({"cpp": cpp, "comments": comments, "environment": environment}[sys.argv[1]]()) or 0)
