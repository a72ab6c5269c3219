"""The whole product on one server, under load, and what it must hold.

`model` makes up the input and knows the results. `clients` send the one and follow a view, and `system` puts them
around a server. `faults`, `tears` and `disks` harm that, `checks` compare it with the model, and `gauges` watch what
it takes.
"""

import sys

from harness import ROOT

sys.path.append(str(ROOT / "clients/python/src"))
