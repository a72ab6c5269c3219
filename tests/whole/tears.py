"""What a power cut may leave of writes that were not yet synced. No byte that was synced is touched."""

import json
import random
import struct
import zlib
from pathlib import Path

# A frame's number, its entries' length and CRC-32, and a salted CRC-32 of those: see `log/src/local/wal.rs`.
HEADER = struct.Struct("<QIII")


def torn(dice: random.Random, whole: bytes) -> bytes:
    """A part of it, or all its length with zeros or rubbish where blocks never reached the disk."""
    cut = dice.randrange(1, len(whole))
    head, rest = whole[:cut], len(whole) - cut
    shapes = [head, head + bytes(rest), head + dice.randbytes(rest), bytes(cut) + whole[cut:]]
    return dice.choice([it for it in shapes if it != whole])


def header(number: int, entries: bytes, salt: int) -> bytes:
    fields = number, len(entries), zlib.crc32(entries)
    return HEADER.pack(*fields, zlib.crc32(HEADER.pack(*fields, 0)[:-4], salt))


def append(path: Path, content: bytes) -> None:
    with path.open("ab") as file:
        file.write(content)


def tear_wal(dice: random.Random, streams: Path) -> None:
    """Begins the frame that would have come next, where the server would have."""
    state = json.loads((streams / "state").read_text().partition("\n")[2])
    salt, folder = state["salt"], streams / "wal"
    number = max([state["next_frame"], *(int(it.name) for it in folder.iterdir())])
    last = folder / f"{number:020}"
    rest = last.read_bytes() if last.exists() else b""
    while len(rest) >= HEADER.size:
        end = HEADER.size + HEADER.unpack_from(rest)[1]
        if rest[: HEADER.size] != header(number, rest[HEADER.size : end], salt):
            break
        number, rest = number + 1, rest[end:]
    entries = dice.randbytes(dice.randrange(20, 9000))
    frame = torn(dice, header(number, entries, salt) + entries)
    # A start, a failure and a flush each begin a new file.
    if rest or dice.random() < 0.2:
        (folder / f"{number:020}").write_bytes(frame)
    else:
        append(last, frame)


def newest(folder: Path, pattern: str) -> list[Path]:
    """The file that was written last, if there is any."""
    files = (it for it in folder.glob(pattern) if it.is_file() and it.stat().st_size > 1)
    return sorted(files, key=lambda it: it.stat().st_mtime_ns)[-1:]


def tear_flush(dice: random.Random, streams: Path) -> None:
    """A flush appends to segments and to the idempotency keys, and then writes the next state."""
    for pattern in "*/*.log", "*/*.index", "keys/*":
        for path in newest(streams, pattern):
            append(path, torn(dice, path.read_bytes()[-4096:]))
    (streams / "state.new").write_bytes(torn(dice, (streams / "state").read_bytes()))


def tear_staged(dice: random.Random, data: Path) -> None:
    """Checkpoints and the lake write each file under a staged name, until it is synced."""
    for parent in "checkpoints", "lake":
        folders = sorted(it for it in (data / parent).rglob("*/") if it.is_dir())
        for folder in dice.sample(folders, min(len(folders), 4)):
            for path in newest(folder, "[!.]*"):
                staged = folder / f".staged#{dice.getrandbits(64)}"
                staged.write_bytes(torn(dice, path.read_bytes()))


def tear(dice: random.Random, data: Path) -> None:
    tear_wal(dice, data / "streams")
    tear_flush(dice, data / "streams")
    tear_staged(dice, data)
