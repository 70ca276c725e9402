"""What docs/state.md promises of the run log."""

import re

from pwflow.state.events import impossible_field
from tests.checkout import CHECKOUT


def documented():
    """Each event, with the words that its rows of the table put in code."""
    page = (CHECKOUT / "docs/state.md").read_text()
    table = page.partition("| Event | Fields |\n|---|---|\n")[2].partition("\n\n")[0]
    fields = {}
    for row in table.splitlines():
        events, words = (re.findall(r"`(\w+)`", cell) for cell in row.split("|")[1:3])
        for event in events:
            fields.setdefault(event, {"event", "time"}).update(words)
    return fields


def undocumented(events):
    """The fields that the table does not list, or whose values are not as declared."""
    known = documented()
    assert events
    return {
        (event["event"], field)
        for event in events
        for field in event
        if field not in known.get(event["event"], ()) or field == impossible_field(event)
    }
