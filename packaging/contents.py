"""What every package holds: the binary, its manual pages and completions, and the licences."""

import json
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMPLETIONS = {
    "bash": "bash-completion/completions/freshet",
    "zsh": "zsh/vendor-completions/_freshet",
    "fish": "fish/vendor_completions.d/freshet.fish",
}
NOTICES = ("licen", "unlicen", "copying", "copyright", "notice")


def call(*command: object, cwd: Path = ROOT) -> str:
    words = [str(it) for it in command]
    return subprocess.run(words, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def lay_out(binary: Path, prefix: Path) -> None:
    """As under `/usr`."""
    own, share = prefix / "bin/freshet", prefix / "share"
    own.parent.mkdir(parents=True)
    call("strip", "--strip-debug", "-o", own, binary)
    call(own, "manual", share / "man/man1")
    for shell, path in COMPLETIONS.items():
        write(share / path, call(own, "completions", shell))
    write(share / "doc/freshet/dependencies.txt", licences())
    shutil.copy(ROOT / "LICENSE", share / "doc/freshet/copyright")
    shutil.copytree(
        ROOT / "examples",
        share / "doc/freshet/examples",
        ignore=shutil.ignore_patterns(".*", "__*"),
    )


def licences() -> str:
    """Each crate that goes into the binary, and each text that comes with one, once."""
    tree = "cargo tree --locked --package freshet-cli --edges normal,build --prefix none"
    used = {tuple(line.split()[:2]) for line in call(*tree.split()).splitlines()}
    host = call("rustc", "--print", "host-tuple").strip()
    metadata = call(
        "cargo", "metadata", "--locked", "--format-version=1", "--filter-platform", host
    )
    names, texts = [], defaultdict(list)
    for crate in json.loads(metadata)["packages"]:
        if crate["source"] and (crate["name"], f"v{crate['version']}") in used:
            names.append(f"{crate['name']} {crate['version']}: {crate['license']}\n")
            # Also those of the C libraries that a crate brings along.
            for file in sorted(Path(crate["manifest_path"]).parent.rglob("*")):
                if (
                    file.name.lower().startswith(NOTICES)
                    and file.suffix != ".rs"
                    and file.is_file()
                ):
                    texts[file.read_text(errors="replace").strip()].append(crate["name"])
    parts = [f"For {', '.join(sorted(set(crates)))}:\n\n{text}\n" for text, crates in texts.items()]
    console = (ROOT / "console/dist/licences.txt").read_text()
    return f"\n{'-' * 80}\n\n".join(["".join(names), *parts, f"For the console:\n\n{console}"])
