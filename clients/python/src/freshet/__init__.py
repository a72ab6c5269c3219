"""A client of Freshet: SQL, streams, and local copies of live views."""

from freshet.client import Client
from freshet.rows import Change, Row
from freshet.view import View
from freshet.wire import FreshetError

__all__ = ["Change", "Client", "FreshetError", "Row", "View"]
