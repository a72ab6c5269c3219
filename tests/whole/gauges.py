"""What the server takes of the machine, and whether that levels off."""

from pathlib import Path
from statistics import median
from typing import NamedTuple

from served import Served


class Gauge(NamedTuple):
    """It has grown clearly once it is past so many times its earlier value, plus so much."""

    name: str
    factor: float
    slack: float


GAUGES = [
    Gauge("memory (MB)", 1.1, 5),
    Gauge("open files", 1, 5),
    Gauge("threads", 1, 5),
    Gauge("checkpoint (ms)", 1.5, 10),
]
Sample = tuple[float, ...]


def sample(server: Served) -> Sample:
    """The checkpoint is the slowest of the pipelines' last ones."""
    process = Path(f"/proc/{server.process.pid}")
    status = dict(it.split(":", 1) for it in (process / "status").read_text().splitlines())
    checkpoints = [
        seconds
        for name, seconds in server.metrics().items()
        if name.startswith("freshet_checkpoint_last_duration_seconds")
    ]
    return (
        int(status["VmRSS"].split()[0]) * 1024 / 1e6,
        len(list((process / "fd").iterdir())),
        int(status["Threads"]),
        max(checkpoints) * 1000,
    )


def medians(samples: list[Sample]) -> Sample:
    return tuple(map(median, zip(*samples, strict=True)))


def line(first: object, cells: list[str]) -> str:
    return f"{first:>5}" + "".join(f"{it:>17}" for it in cells)


def growth(tenths: list[list[Sample]]) -> list[str]:
    """The gauges that are clearly higher in the last fifth of a run than in its middle fifth."""
    middle, last = medians(tenths[4] + tenths[5]), medians(tenths[8] + tenths[9])
    return [
        f"{it.name} grew from {before:.1f} to {after:.1f}"
        for it, before, after in zip(GAUGES, middle, last, strict=True)
        if after > before * it.factor + it.slack
    ]
