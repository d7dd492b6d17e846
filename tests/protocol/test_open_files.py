"""What is flushed before a trainer is killed. Each case runs in a process that then just ends."""

import bz2
import gzip
import lzma
import subprocess
import sys

PRELUDE = """
import bz2, csv, gc, gzip, io, logging, logging.handlers, lzma, os, queue, sys, threading, time
from ftd.protocol.open_files import flush_outputs
os.chdir(sys.argv[1])
"""


def run(folder, source):
    command = [sys.executable, "-c", f"{PRELUDE}{source}\nos._exit(0)", folder]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stderr


def test_handlers_queues_and_wrapped_files_are_written_out(tmp_path):
    said = run(
        tmp_path,
        """
class Slow(logging.FileHandler):
    def emit(self, record):
        time.sleep(0.01)
        super().emit(record)

class Table(io.TextIOWrapper):
    pass

class Session:
    def flush(self):
        open("committed", "w")

def memory(name):
    return logging.handlers.MemoryHandler(1000, target=logging.FileHandler(name))

logging.getLogger("preloaded").addHandler(memory("frozen"))
gc.freeze()
records, session = queue.Queue(), Session()
listener = logging.handlers.QueueListener(records, Slow("queued"), memory("both"))
listener.start()
never_started = logging.handlers.QueueListener(queue.Queue())
logging.root.addHandler(logging.handlers.QueueHandler(records))
closed, reader = open("closed", "w"), gzip.open(io.BytesIO(gzip.compress(b"read")))
closed.close()
files = [open("plain", "w"), Table(open("table", "wb")), gzip.open(open("gz", "wb"), "wt")]
files += [bz2.open("bz2", "wt"), lzma.open("xz", "wt")]
for number in range(10):
    logging.getLogger("preloaded").warning(number)
    for file in files:
        print(number, file=file)
flush_outputs(30, closing=True)
assert reader.read() == b"read"
""",
    )
    found = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert (said, found.pop("closed")) == ("", b"")
    for name, module in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        found[name] = module.decompress(found[name])
    names = ("frozen", "queued", "both", "plain", "table", "gz", "bz2", "xz")
    assert found == dict.fromkeys(names, b"0\n1\n2\n3\n4\n5\n6\n7\n8\n9\n")


def test_what_blocks_or_fails_is_named_once_and_holds_up_nothing_else(tmp_path):
    said = run(
        tmp_path,
        """
class Remote(logging.Handler):
    def flush(self):
        threading.Event().wait()

target = logging.FileHandler("log")
handlers = [Remote(), logging.handlers.MemoryHandler(9, target=target), Remote()]
handlers[1].handle(logging.makeLogRecord({"msg": "kept", "levelno": 0}))
full, plain, packed = open("/dev/full", "wb"), open("plain", "w"), gzip.open("gz", "wt")
full.write(b"lost")
plain.write("kept")
flush_outputs(2, closing=False)
packed.write("still open")
""",
    )
    assert said == (
        "ftd: the last output may be lost; not flushed: "
        "/dev/full (No space left on device), a Remote (too slow)\n"
    )
    assert [(tmp_path / name).read_text().strip() for name in ("log", "plain")] == ["kept"] * 2
