"""Makes the archive, the Debian package and the wheel of a binary, and tries each.

package.py BINARY FOLDER
"""

import gzip
import platform
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import fill

from contents import ROOT, call, lay_out, write

HERE = ROOT / "packaging"
MACHINE = platform.machine()
# A binary runs with the C library that it was built against, or a later one.
GLIBC = platform.libc_ver()[1]


def archive(prefix: Path, version: str, work: Path, out: Path) -> Path:
    name = f"freshet-{version}-linux-{MACHINE}"
    shutil.copytree(prefix, work / name)
    call("tar", "--owner=0", "--group=0", "-czf", out / f"{name}.tar.gz", name, cwd=work)

    call("tar", "-xf", out / f"{name}.tar.gz", "--one-top-level=installed", cwd=work)
    return work / "installed" / name


def changelog(version: str) -> str:
    """One entry in Debian's form, with the subjects of the commits since the tag before."""
    tags = call(
        "git", "tag", "--merged", "HEAD", "--no-contains", "HEAD", "--sort=-creatordate"
    ).split()
    subjects = call("git", "log", "--format=%s", f"{tags[0]}..HEAD" if tags else "HEAD")
    changes = (
        fill(it, 80, initial_indent="  * ", subsequent_indent="    ")
        for it in subjects.splitlines()
    )
    signature = call("git", "log", "-1", "--format=%an <%ae>  %cD")
    lines = [f"freshet ({version}) stable; urgency=medium", "", *changes, "", f" -- {signature}"]
    return "\n".join(lines)


def debian(prefix: Path, version: str, work: Path, out: Path) -> Path:
    root = work / "root"
    shutil.copytree(prefix, root / "usr")
    for page in list((root / "usr/share/man/man1").iterdir()):
        page.with_suffix(".1.gz").write_bytes(gzip.compress(page.read_bytes(), mtime=0))
        page.unlink()
    changes = gzip.compress(changelog(version).encode(), mtime=0)
    (root / "usr/share/doc/freshet/changelog.gz").write_bytes(changes)
    write(root / "usr/share/doc/freshet/copyright", (HERE / "copyright").read_text())
    write(root / "usr/lib/systemd/system/freshet.service", (HERE / "freshet.service").read_text())
    write(root / "etc/freshet/conf.d/freshet.toml", (HERE / "freshet.toml").read_text())
    control = (HERE / "debian/control").read_text()
    control = control.format(
        version=version,
        architecture=call("dpkg", "--print-architecture").strip(),
        email=call("git", "log", "-1", "--format=%ae").strip(),
        kilobytes=call("du", "-sk", root).split()[0],
        glibc=GLIBC,
    )
    shutil.copytree(HERE / "debian", root / "DEBIAN")
    write(root / "DEBIAN/control", control)
    call("dpkg-deb", "--root-owner-group", "-Zgzip", "--build", root, out)

    call("dpkg-deb", "--extract", *out.glob("*.deb"), work / "installed")
    return work / "installed/usr"


def wheel(prefix: Path, version: str, work: Path, out: Path) -> Path:
    """The client's own, with all the rest as its data, which pip puts under the environment's prefix."""
    call(sys.executable, "-m", "pip", "wheel", "--quiet", ROOT / "clients/python", cwd=work)
    call(sys.executable, "-m", "wheel", "unpack", *work.glob("*.whl"), cwd=work)
    unpacked = work / f"freshet-{version}"
    shutil.copytree(prefix / "bin", unpacked / f"{unpacked.name}.data/scripts")
    shutil.copytree(prefix / "share", unpacked / f"{unpacked.name}.data/data/share")
    about = unpacked / f"{unpacked.name}.dist-info/WHEEL"
    tag = f"manylinux_{GLIBC.replace('.', '_')}_{MACHINE}"
    write(about, about.read_text().replace("-any", f"-{tag}").replace("lib: true", "lib: false"))
    call(sys.executable, "-m", "wheel", "pack", "--dest-dir", out, unpacked)

    call(sys.executable, "-m", "venv", work / "installed")
    call(work / "installed/bin/pip", "install", "--quiet", "--no-index", *out.glob("*.whl"))
    call(work / "installed/bin/python", "-c", "from freshet import Client", cwd=work)
    return work / "installed"


def run_the_example(prefix: Path) -> None:
    binary, folder = prefix / "bin/freshet", prefix / "share/doc/freshet/examples/quickstart"
    call(binary, "run", "sales.sql", cwd=folder)
    table = call(
        binary, "sql", "-e", "SELECT * FROM lake.shop.sales_by_hour ORDER BY 1, 2", cwd=folder
    )
    if not table or table not in (ROOT / "README.md").read_text():
        sys.exit(f"{binary} doesn't give the README's table, but:\n{table}")


def main(binary: Path, out: Path) -> None:
    version = call(binary, "--version").split()[1]
    out.mkdir(parents=True)
    with TemporaryDirectory() as folder:
        lay_out(binary, prefix := Path(folder, "prefix"))
        for make in archive, debian, wheel:
            (work := Path(folder, make.__name__)).mkdir()
            run_the_example(make(prefix, version, work, out))
    write(out / "SHA256SUMS", call("sha256sum", *sorted(it.name for it in out.iterdir()), cwd=out))
    print(*sorted(out.iterdir()), sep="\n")


if __name__ == "__main__":
    match sys.argv[1:]:
        case [binary, out]:
            main(Path(binary).absolute(), Path(out).absolute())
        case _:
            sys.exit(__doc__)
