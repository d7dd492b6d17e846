"""Ledgers with chosen times, and pages as a parser sees them."""

from collections import defaultdict
from html.parser import HTMLParser

from ftd.core.ledger import extend
from ftd.protocol.records import (
    Cause,
    Committed,
    Created,
    Generation,
    Member,
    Restore,
    Saving,
    Settings,
)
from ftd.protocol.snapshots import Layout, SnapshotId
from ftd.report.timeline import Timeline

EPOCH = 1_800_000_000
LAYOUT = Layout(1, 1, "fingerprint")


class Chronicle:
    """Each method takes the seconds since the job's creation. The ledger's own rules apply."""

    def __init__(self, name="lm"):
        self.view, self.records, self._members = None, [], {}
        self.add(0, Created("id", name))

    def add(self, at, body):
        author = self.view.generation.members[0].nonce if self.view and self.view.generation else ""
        self.view = extend(self.view, body, author, "nonce", EPOCH + at)
        self.records.append(self.view.head)

    def generation(self, at, hosts, *causes, training=True, **fields):
        for name in set(hosts) - self._members.keys():
            self._members[name] = Member(name, name, ("127.0.0.1", 1), 8)
        members = tuple(map(self._members.get, hosts))
        self.add(
            at, Generation(self.view.state.generation + 1, members, training, causes, **fields)
        )

    def run(self, at, formed_at, hosts, cause="opened", **fields):
        opening = Cause(cause, hosts[0])
        self.generation(at, hosts[:1], opening, training=False, opens=Settings(), **fields)
        self.generation(formed_at, hosts, Cause("formed"), restore=fields.get("restore"))

    def memory(self, step):
        return Restore(SnapshotId(step, self.view.state.generation), layout=LAYOUT)

    def commit(self, at, step, nonfinite=()):
        snapshot, folder = SnapshotId(step, self.view.state.generation), f"checkpoints/{at}"
        self.add(at, Saving(snapshot, folder, LAYOUT))
        self.add(at + 1, Committed(snapshot, folder, 1, nonfinite))
        return Restore(snapshot, folder)

    def timeline(self, alive_at=None):
        timeline = Timeline()
        for record in self.records:
            timeline.add(record)
        timeline.close(alive_at and EPOCH + alive_at)
        return timeline


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text, self.lanes = [], "", []
        self._open, self._texts = [], defaultdict(list)
        self.feed(html)
        assert not self._open

    def texts(self, name):
        """Of each element with that tag or class."""
        return self._texts[name]

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.elements.append((tag, attributes))
        if tag != "meta":
            self._open.append(({tag, *attributes.get("class", "").split()}, len(self.text)))

    def handle_endtag(self, tag):
        names, start = self._open.pop()
        assert tag in names
        for name in names:
            self._texts[name].append(self.text[start:])
        if tag == "span" and "label" in self._open[-1][0]:
            self.lanes.append(self.text[start:])

    def handle_data(self, data):
        if self._open and "style" not in self._open[-1][0]:
            self.text += data
