"""Reads include/gpurdma.h, as cbindgen writes it, for the reference and the checks that it drives."""

import re
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HEADER = ROOT / "include" / "gpurdma.h"

COMMENT = r"/\*\*(?P<doc>(?:(?!\*/).)*)\*/\s*"
ITEM = re.compile(rf"(?:{COMMENT})?(?P<code>#[^\n]*|[^\s/][^;{{]*(?:\{{.*?\n\}}[^;]*)?;)\s*", re.DOTALL)
MEMBER = re.compile(rf"(?:{COMMENT})?(?P<code>[^\s/][^;]*);", re.DOTALL)


@dataclass
class Variable:
    """A parameter or a field. An array's type ends with its length, as in char[32]."""

    name: str
    type: str
    doc: str = ""


@dataclass
class Item:
    """A constant, a handle type, an alias, a callback type, a struct or a function."""

    kind: str
    name: str
    doc: str
    code: str
    type: str = ""
    members: list[Variable] = field(default_factory=list)


def prose(comment: str | None) -> str:
    return re.sub(r"(?m)^ *\* ?", "", comment or "").strip()


def tidy(type_name: str) -> str:
    return " ".join(re.sub(r"\b(struct|union) ", "", type_name).split())


def variable(code: str, doc: str = "") -> Variable:
    parts = re.fullmatch(r"(.*?)(\w+)((?:\[\w+\])*)|(.*?\(\*)(\w+)(\).*)", code.strip(), re.DOTALL)
    if not parts:
        raise ValueError(f"cannot read the declaration {code!r}")
    before, name, after = (part for part in parts.groups() if part is not None)
    return Variable(name, tidy(before.strip() + after), doc)


def parameters(code: str) -> list[Variable]:
    return [] if code == "void" else [variable(part) for part in re.split(r",(?![^()]*\))", code)]


def item(code: str, doc: str) -> Item:
    def match(pattern: str) -> re.Match[str] | None:
        return re.fullmatch(pattern, code, re.DOTALL)

    if found := match(r"#define (\w+) (.*)"):
        return Item("constant", found[1], doc, code, found[2])
    if found := match(r"typedef struct (\w+) \1;"):
        return Item("handle", found[1], doc, code)
    if found := match(r"typedef (?:struct|union) (\w+) \{(.*)\} \1;"):
        fields = [variable(member["code"], prose(member["doc"])) for member in MEMBER.finditer(found[2])]
        return Item("struct", found[1], doc, code, members=fields)
    if found := match(r"typedef ([^(]*)\(\*(\w+)\)\((.*)\);"):
        return Item("callback", found[2], doc, code, tidy(found[1]), parameters(found[3]))
    if found := match(r"typedef (.*?)(\w+);"):
        return Item("alias", found[2], doc, code, tidy(found[1]))
    if found := match(r"([^(]*?)(\w+)\((.*)\);"):
        return Item("function", found[2], doc, code, tidy(found[1]), parameters(found[3]))
    raise ValueError(f"cannot read the declaration {code!r}")


def read() -> list[Item]:
    """All that the header declares, in its order."""
    text = re.sub(r"(?s)/\* .*?\*/|#ifdef __cplusplus.*?#endif[^\n]*", "", HEADER.read_text())
    return [
        item(found["code"], prose(found["doc"]))
        for found in ITEM.finditer(text)
        if not re.match(r"#(?!define \w+ )|struct \w+;", found["code"])
    ]
