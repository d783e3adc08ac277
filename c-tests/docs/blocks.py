"""usage: blocks.py ROOT PAGE

Checks a page's links, and compiles and runs each of its blocks of c, cpp and cuda. After the language,
`ranks=N` runs it as N ranks, and `fragment` marks a block that is not a program. Blocks of cuda are
only compiled unless there is a GPU.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT, PAGE = map(Path, sys.argv[1:])
LIBRARY_DIR = Path(os.environ["GPURDMA_LIBRARY"]).parent
ON_GPU = os.environ["GPURDMA_DEVICE"] == "cuda"
COMPILERS = {"c": ["cc", "-std=gnu11"], "cpp": ["c++", "-std=c++17"]}
BLOCK = re.compile(r"^```(\S*)([^\n]*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def check_links(text):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", text))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = PAGE.parent / path if path else PAGE
        assert target.exists(), f"the link to {path} leads nowhere"
        assert not anchor or anchor in anchors(target), f"{target.name} has no heading for #{anchor}"


def run_block(language, options, source):
    ranks = options.removeprefix("ranks=")
    assert not ranks or ranks.isdigit(), f"unknown option {options}"
    if language == "cuda":
        command = [ROOT / "c-tests/support/with-nvcc", LIBRARY_DIR, source, *["--run"] * ON_GPU]
    else:
        command = [source.with_suffix("")]
        flags = ["-Wall", "-Wextra", "-Werror", f"-I{ROOT / 'include'}", "-pthread", "-o", *command]
        libraries = [f"-L{LIBRARY_DIR}", f"-Wl,-rpath,{LIBRARY_DIR}", "-lgpurdma", "-lm"]
        subprocess.run([*COMPILERS[language], *flags, source, *libraries], check=True)
    launcher = [ROOT / "scripts/ranks", ranks] if ranks else []
    subprocess.run(launcher + command, cwd=source.parent, check=True)


def main():
    text = PAGE.read_text()
    # The bundle leaves out the sources that links may lead to.
    if (ROOT / "src").exists():
        check_links(text)
    lacks_nvcc = False
    for block in BLOCK.finditer(text):
        language, options = {"c++": "cpp"}.get(block[1], block[1]), block[2].strip()
        if language not in ("c", "cpp", "cuda") or options == "fragment":
            continue
        if language == "cuda" and not shutil.which("nvcc"):
            lacks_nvcc = True
            continue
        line = text.count("\n", 0, block.start(3)) + 1
        print(f"{PAGE.name}:{line}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder) / f"block.{'cu' if language == 'cuda' else language}"
            source.write_text(f'#line {line} "{PAGE.name}"\n{block[3]}')
            run_block(language, options, source)
    if lacks_nvcc:
        print("no nvcc for this page's blocks of cuda")
        sys.exit(1 if "nvcc" in os.environ.get("GPURDMA_REQUIRE", "").lower() else 77)


main()
