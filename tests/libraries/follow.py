import json
import sys
import threading
import time

import freshet

started = threading.Event()


def report(changes: list[freshet.Change]) -> None:
    started.wait()
    counts = [
        sum((bool(it.old), bool(it.new)) == kind for it in changes)
        for kind in [(False, True), (True, True), (True, False)]
    ]
    print(
        json.dumps({"changes": counts, "a": sorted(str(it["id"]) for it in view.find(tag="a"))}),
        flush=True,
    )


view = freshet.Client(sys.argv[1]).view("v", indexes=["tag"], archive=sys.argv[2], on_change=report)
started.set()
while not (isinstance(view.error, freshet.FreshetError) and not view.error.may_pass):
    time.sleep(0.01)
print(view.error.status)
