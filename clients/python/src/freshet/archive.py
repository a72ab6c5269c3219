"""Reads an archive's last snapshot and the diffs after it."""

import gzip
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from freshet.rows import Rows
from freshet.wire import FreshetError, parse

FORMAT = 1
MANIFEST = "manifest.json"

Fetch = Callable[[str], bytes]


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise FreshetError(f"the archive's {name}: {error}") from error


def load(fetch: Fetch, view: str, indexes: Iterable[Sequence[str]]) -> Rows:
    with blaming(MANIFEST):
        manifest = parse(fetch(MANIFEST))
        if manifest["format"] > FORMAT:
            raise ValueError("it is from a newer version of Freshet")
        if manifest["view"] != view:
            raise ValueError(f"it is that of the view {manifest['view']}")
        entries = manifest["entries"]
        first = max(at for at, it in enumerate(entries) if it["kind"] == "snapshot")
    rows = Rows(entries[first]["columns"], entries[first]["key"], indexes)
    for entry in entries[first:]:
        if entry.get("previous") != rows.position:
            raise FreshetError(
                f"the archive's {MANIFEST}: it lacks the diff before that to {entry['position']}"
            )
        rows.position = entry["position"]
        for file in entry["files"]:
            with blaming(name := file["name"]):
                if "/" in name or "\\" in name:
                    raise ValueError("it lies outside the archive")
                if hashlib.sha256(packed := fetch(name)).hexdigest() != file["sha256"]:
                    raise ValueError("it is damaged: its checksum is not the manifest's")
                rows.apply([parse(it) for it in gzip.decompress(packed).splitlines()])
    return rows
