import os
import subprocess
import sys

import pytest

from ftd.launcher.processes import descendants

STORY = """
import subprocess, sys, psutil
from ftd.launcher.processes import descendants

descendants.adopt_orphans()
child = subprocess.Popen(["sh", "-c", sys.argv[1]], stdout=subprocess.PIPE)
pids = {child.pid, int(child.stdout.readline())}
scans, scan = [], descendants.kill_descendants
descendants.kill_descendants = lambda **options: scans.append(1) or scan(**options)
print(descendants.kill_known_first([child.pid]), any(map(psutil.pid_exists, pids)), len(scans))
"""


@pytest.mark.parametrize(
    ("script", "scans"), [("echo $$; exec sleep 60", 0), ("setsid sleep 60 & echo $!; wait", 1)]
)
def test_all_processes_are_searched_only_for_descendants_that_are_left(script, scans):
    done = subprocess.run(
        [sys.executable, "-c", STORY, script], capture_output=True, text=True, timeout=30
    )
    assert done.stdout == f"[] False {scans}\n", done.stderr


def test_a_process_that_outlives_sigkill_is_named_after_a_bounded_wait(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:

        class AllOthers:
            def __contains__(self, pid):
                return pid != child.pid

        monkeypatch.setattr(os, "kill", lambda pid, number: None)
        assert descendants.kill_descendants(AllOthers(), timeout=0.05) == [child.pid]
        child.communicate(b"\n")
