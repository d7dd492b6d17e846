"""Each private name that the launcher relies on, against the installed torch and Python."""

import logging
import os
import random
import subprocess
import sys
import traceback
import uuid
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from ftd.launcher.processes import bootstrap, internals
from tests.private_names import private_uses
from tests.versions import needs_torch, torch_is_before


def python(source, cwd=None):
    """Runs it in a new interpreter, as it changes that interpreter's state. Returns its words."""
    source = f"import os, sys\nfrom ftd.launcher.processes import internals\n{source}"
    done = subprocess.run(
        [sys.executable, "-c", source], cwd=cwd, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_no_other_module_of_ftd_uses_a_private_name():
    allowed = Path(internals.__file__), Path("protocol/internals.py")
    found = private_uses(Path(internals.__file__).parents[2], *allowed)
    # A metric's suffix, an option in fstab, and ftd's own names where the scanner cannot tell.
    harmless = {"_total", "_netdev", "_Key", "_Value", "_read", "_unsaved", "_accept", "_leave"}
    harmless |= {"_run_datagrams_and_timers", "Syncer._seeds", "Syncer._unanswered"}
    assert [use for use in found if use.rpartition(" ")[2] not in harmless] == []


def test_a_cold_trainer_loads_no_other_module_because_of_it():
    listing = "import sys, {}; print(*sys.modules)"
    others = "ftd.launcher.processes, ftd.protocol.console, ftd.protocol.signals"
    without, with_it = (
        set(subprocess.check_output([sys.executable, "-c", listing.format(names)]).split())
        for names in (f"importlib, {others}", f"{internals.__name__}, {others}")
    )
    assert with_it - without == {internals.__name__.encode()}


@pytest.mark.parametrize("name", internals.TORCH_LAZY_IMPORTS)
def test_the_lazy_imports_exist(name):
    if name == "torch.profiler._cupti_monitor" and not version("torch").startswith("2.13."):
        pytest.skip("only torch 2.13 is known to import it")
    assert find_spec(name) is not None


@pytest.mark.long
def test_both_cleaners_of_shared_memory_are_recognised():
    kinds = python(
        "import psutil, torch\n"
        "from multiprocessing import resource_tracker\n"
        "resource_tracker.ensure_running()\n"
        "torch.multiprocessing.set_sharing_strategy('file_system')\n"
        "torch.zeros(1).share_memory_()\n"
        "children = psutil.Process().children()\n"
        "print(*(internals.shm_cleaner_kind(child.cmdline()) for child in children))\n"
        "print(internals.shm_cleaner_kind(sys.orig_argv[:1]), internals.shm_cleaner_kind([]))"
    )
    assert sorted(kinds) == ["None", "None", "resource_tracker", "shm_manager"]


STACK = """
import sys, traceback
print(sys.modules["__main__"].__dict__ is globals(), traceback.extract_stack()[0].name)
raise ValueError
"""


@pytest.mark.parametrize(("kind", "words"), [("module", ["-m", "probe"]), ("file", ["probe.py"])])
def test_a_script_runs_and_fails_as_under_plain_python(tmp_path, kind, words):
    (tmp_path / "probe.py").write_text(STACK)
    plain, ours = (
        subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        for command in ([sys.executable, *words], bootstrap.cold_command(kind, words[-1:], True))
    )
    assert plain.stdout.split()[1] in internals.OUTERMOST_FUNCTIONS
    assert plain.stdout.split()[0] == ours.stdout.split()[0] == "True"
    assert ours.stderr == plain.stderr


def test_only_the_outermost_frames_of_a_file_are_dropped():
    with pytest.raises(ValueError) as raised:
        exec(compile("raise ValueError", "script.py", "exec"))
    trace = internals.without_frames_of(__file__, raised.tb)
    assert [frame.filename for frame in traceback.extract_tb(trace)] == ["script.py"]
    assert internals.without_frames_of("script.py", raised.tb) is raised.tb


@pytest.mark.long
def test_torchs_excepthook_counts_as_a_default_and_the_scripts_does_not():
    assert python(
        "import torch.distributed as dist\n"
        "print(internals.is_default_excepthook(sys.excepthook))\n"
        "os.environ['GLOO_SOCKET_IFNAME'] = 'lo'\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "print(sys.excepthook is not sys.__excepthook__)\n"
        "print(*map(internals.is_default_excepthook, (sys.excepthook, lambda *_: None)))"
    )[-3:] == ["True", "True", "False"]


def test_a_fork_gets_its_own_native_thread_id():
    assert python(
        "import threading\n"
        "if os.fork() == 0:\n"
        "    internals.refresh_native_thread_id()\n"
        "    print(threading.main_thread().native_id == os.getpid())\n"
        "else:\n"
        "    os.wait()"
    ) == ["True"]


def test_log_records_count_from_the_restart_of_the_clock():
    before, after = python(
        "import logging, time\n"
        "time.sleep(1)\n"
        "print(logging.makeLogRecord({}).relativeCreated)\n"
        "internals.restart_logging_clock()\n"
        "print(logging.makeLogRecord({}).relativeCreated)"
    )
    assert 0 <= float(after) < 1000 <= float(before)


def test_loggers_are_listed_without_their_placeholders():
    logger = logging.getLogger("test_internals.placeholder.leaf")
    assert logger in internals.existing_loggers()
    assert all(isinstance(each, logging.Logger) for each in internals.existing_loggers())


def test_reads_of_the_environment_are_recorded_only_by_name_and_in_the_block():
    with internals.recording_environ_reads(names := set()):
        os.getenv("FIRST"), os.environ.get("SECOND"), "THIRD" in os.environ
        os.environ.copy(), list(os.environ.items())
    os.getenv("LATER")
    assert names == {"FIRST", "SECOND", "THIRD"}


def test_a_copy_of_the_environment_is_a_sweep_and_writes_are_seen():
    seen = []
    with internals.watching_environ(
        seen.append, lambda: seen.append("*"), lambda *w: seen.append(w)
    ):
        dict(os.environ)
        os.environ["FTD_TEST"] = "1"
        del os.environ["FTD_TEST"]
    assert seen == ["*", ("FTD_TEST", "1"), ("FTD_TEST", None)]


def test_loads_nest_and_a_finder_tells_an_import_from_a_question(tmp_path):
    (tmp_path / "outer.py").write_text("import inner")
    (tmp_path / "inner.py").write_text("")
    assert python(
        "import contextlib, importlib.util\n"
        "class Finder:\n"
        "    def find_spec(name, *_): print(internals.is_finder_called_to_import())\n"
        "@contextlib.contextmanager\n"
        "def around(spec): print(spec.name); yield; print('end')\n"
        "sys.meta_path.insert(0, Finder); importlib.util.find_spec('outer')\n"
        "with internals.around_module_loads(around): import outer",
        cwd=tmp_path,
    ) == ["False", "True", "outer", "True", "inner", "end", "end"]


def test_the_caller_is_found_outside_a_file():
    assert internals.calling_file("elsewhere") == __file__ != internals.calling_file(__file__)


def test_the_sources_of_entropy_and_the_start_of_cuda_are_where_they_were(monkeypatch):
    def stop(*_):
        raise LookupError

    for place in (*internals.ENTROPY, internals.CUDA_START):
        monkeypatch.setattr(".".join(place), stop)
    cuda = sys.modules["torch"].cuda
    for use in (uuid.uuid4, random.SystemRandom().random, cuda.init, cuda.current_device):
        with pytest.raises(LookupError):
            use()


def test_a_gpu_gets_the_allowed_cpus_of_its_numa_node(monkeypatch):
    needs_torch("2.9", "it has no NUMA binding")
    if not Path("/sys/devices/system/node/node0/cpulist").exists():
        pytest.skip("the kernel shows no NUMA nodes")
    # The one step that needs a GPU.
    word = "gpu" if torch_is_before("2.14") else "device"
    monkeypatch.setattr(f"torch.numa.binding._get_numa_node_index_for_{word}_index", lambda **_: 0)
    cpus = internals.numa_cpus("node", 0)
    assert cpus == sorted(cpus) and cpus and set(cpus) <= os.sched_getaffinity(0)


def test_a_logs_plugin_is_found_by_its_entry_point():
    assert internals.logs_specs_class("default").__name__ == "DefaultLogsSpecs"
    with pytest.raises(ValueError, match="absent"):
        internals.logs_specs_class("absent")
