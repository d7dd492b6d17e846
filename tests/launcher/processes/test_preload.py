"""A preloaded module is imported once, and behaves as if each trainer had imported it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

from tests.launcher.torchrun.support import FTD_RUN, ROOT, write

pytestmark = pytest.mark.long

# What `mine` does as it loads, and the reason for which it must be dropped.
UNSAFE = {
    "import os; RANK = os.environ.get('RANK')": "mine reads RANK",
    "import os; RANK = int(os.environ['RANK'])": "mine reads RANK",
    "import os\ntry: os.getenv('RANK')\nexcept BaseException: pass": "mine reads RANK",
    "import os; ALL = dict(os.environ)": "reads the whole environment",
    "from os import getpid; PID = getpid()": "reads its process id",
    "import threading, time; threading.Thread(target=time.sleep, args=[60]).start()": "threads",
    "import torch; torch.ones(10**7).exp().sum()": "starts threads",
    "import torch; torch.cuda.is_initialized = lambda: True": "starts CUDA",
    "import torch; torch.zeros(1, device='cuda')": "starts CUDA",
    "import torch.distributed as d; d.init_process_group('gloo')": "uses the process group",
    "import torch.distributed as d; FIRST = not d.is_initialized()": "uses the process group",
    "import random; random.seed(0)": "Python's random stream",
    "import random; NAME = random.random()": "Python's random stream",
    "import torch; torch.manual_seed(0)": "torch's random stream",
    "import numpy; numpy.random.seed(0)": "NumPy's random stream",
    "import random; STREAM = random.Random()": "makes a random stream",
    "import numpy; STREAM = numpy.random.default_rng()": "makes a random stream",
    "import torch; STREAM = torch.Generator(); STREAM.seed()": "makes a random stream",
    "import uuid; NAME = uuid.uuid4()": "draws random bytes",
    "import signal; signal.signal(signal.SIGUSR1, print)": "sets a signal handler",
    "LOG = open('log', 'a')": "writes to",
    "DATA = open('named')": "named open",
    "import subprocess; CHILD = subprocess.Popen(['sleep', '1'])": "leaves a process running",
    "import logging; logging.basicConfig()": "sets up the root logger",
    "import io, sys; sys.stdout = io.StringIO()": "replaces sys.stdout",
    "import os; os.chdir('/')": "changes the working directory",
    "import torch; torch.set_default_dtype(torch.float64)": "torch's global settings",
}
FAILING = {
    "raise ValueError('no')": "error: --preload mine: importing mine fails with ValueError: no",
    "import sys; sys.exit(3)": "error: --preload mine: importing mine fails with SystemExit: 3",
    "import absent": "fails with ModuleNotFoundError: No module named 'absent'",
    "def f(:": "fails with SyntaxError",
}
COUNTS = "import os, sys; LOADER = os.getppid()\n"  # in a trainer, it would be the fork server
IS_WARM = "\nimport os, library; print(library.LOADER != os.getppid())"
HOME = {"site/library.py": COUNTS + "HOME = os.environ.get('HOME_OF_IT')"}
LAZY = {
    "site/library/__init__.py": COUNTS + "import importlib\n"
    "def __getattr__(name):\n"
    "    if name != 'Part': raise AttributeError(name)\n"
    "    globals()[name] = importlib.import_module('library.part').Part\n"
    "    return globals()[name]",
    "site/library/part.py": "import os; Part = os.environ.get('PART')",
}
# A script, its other files, and what it prints. Each gets `library` warm.
SAFE = {
    "a constant is set first": (
        "import os; os.environ['HOME_OF_IT'] = 'here'\nimport library; print(library.HOME)",
        HOME,
        "here",
    ),
    "a variable is set too late": (
        "import os, library; os.environ['HOME_OF_IT'] = 'here'; print(library.HOME)",
        HOME,
        "None",
    ),
    "a variable is set between a package and its lazy part": (
        "import os, sys, library\nprint('library.part' in sys.modules, 'Part' in vars(library))\n"
        "os.environ['PART'] = 'late'\nfrom library import Part\n"
        "print(Part, 'library.part' in sys.modules)",
        LAZY,
        "False False\nlate True",
    ),
    "a function's import comes after those at the top": (
        "def unused():\n    from library import Part\nimport os, library, other\n"
        "os.environ[''.join('PART')] = 'late'; print('library.part' in library.sys.modules)",
        LAZY | {"site/other.py": ""},
        "False",
    ),
    "the module sets a variable, a path and a filter": (
        "import os, sys, warnings; warnings.simplefilter('error'); print(os.getenv('SET'))\n"
        "import library; print(os.getenv('SET'), sys.path[-1]); warnings.warn('hush')",
        {
            "site/library.py": COUNTS + "os.environ['SET'] = '1'; sys.path.append('/added')\n"
            "import warnings; warnings.filterwarnings('ignore', 'hush')"
        },
        "None\n1 /added",
    ),
    "the module draws after the script has seeded": (
        "import random; random.seed(1); import library; print(random.random())",
        {"site/library.py": COUNTS + "import random; random.random()"},
        "0.8474337369372327",
    ),
    "the module keeps sys.stderr": (
        "import io, sys; sys.stderr = io.StringIO(); import library\n"
        "library.log.error('kept'); print(repr(sys.stderr.getvalue()))",
        {
            "site/library.py": COUNTS + "import logging; log = logging.getLogger('library')\n"
            "log.addHandler(logging.StreamHandler())"
        },
        r"'kept\n'",
    ),
    "the module multiplies with NumPy's threads": (
        "import library; print((library.ONES @ library.ONES)[0, 0])",
        {"library.py": COUNTS + "import numpy; ONES = numpy.ones((600, 600)); ONES @ ONES"},
        "600.0",
    ),
    "the module does not need torch": (
        "import sys, library; print('torch' in sys.modules)",
        {"library.py": COUNTS + "import logging; logging.getLogger('own').debug('fine')"},
        "False",
    ),
    "the script imports a part of the module first": (
        "import config, library; print(library.SIZE)",
        {"library.py": COUNTS + "from config import SIZE", "config.py": "SIZE = 1"},
        "1",
    ),
}
# Only the BLAS in NumPy's wheels ends its threads at a fork. With another, the module is dropped.
if numpy.show_config("dicts")["Build Dependencies"]["blas"]["name"] != "scipy-openblas":
    del SAFE["the module multiplies with NumPy's threads"]
HIDDEN = "import os; os.environ[''.join('HOME_OF_IT')] = 'here'\n"
# A script that would get another `library` than the fork server has, and what the server says.
DIFFERENT = {
    "a hidden setting": (HIDDEN + "import library", HOME, "HOME_OF_IT is set before library"),
    "a hidden setting before a lazy part": (
        "import os, library; os.environ[''.join('PART')] = '1'\nfrom library import Part",
        LAZY,
        "PART is set before library.part",
    ),
    "a setting after the module was handed over with another": (
        "__import__('inner')\n" + HIDDEN + "import library",
        {
            "site/library.py": "import inner\n" + HOME["site/library.py"],
            "site/inner.py": "",
        },
        "HOME_OF_IT is set, maybe before library",
    ),
    "another copy on the path": (
        "import sys; sys.path.insert(0, 'vendor'); import library",
        {**HOME, "vendor/library.py": ""},
        "vendor/library.py is put on sys.path",
    ),
    "an optional module on the path": (
        "import sys; sys.path.append('vendor'); import library",
        {"site/library.py": "try: import extra\nexcept ImportError: pass", "vendor/extra.py": ""},
        "vendor/extra.py is put on sys.path",
    ),
    "a blocked module": (
        "import sys; sys.modules['extra'] = None; import library",
        {"site/library.py": "try: import extra\nexcept ImportError: pass", "site/extra.py": ""},
        "sys.modules['extra'] is set",
    ),
    "a changed part": (
        "import config; config.SIZE = 2; import library",
        {"library.py": "from config import SIZE", "config.py": "SIZE = 1"},
        "config.SIZE is set before library",
    ),
    "a file that the script writes": (
        "open('settings', 'w').write('22'); import library",
        {"library.py": "SIZE = open('settings').read()", "settings": "1"},
        "settings is changed before library",
    ),
    "another folder": (
        "import os; os.chdir('/'); import library",
        {"library.py": ""},
        "the working directory is changed",
    ),
}
LAST = "import os, library\nif os.environ['RANK'] == '1': "
OTHERS = {
    "last setback": {"train.py": "", "library.py": "import os; os.chdir('/')", "setbacks": "5"},
    "streams": {
        "train.py": "import library as it\n"
        "print(it.A.random(), it.B.random(), it.C.random(), it.D.random())",
        "site/library.py": "import random, numpy.random as n\n"
        "A, B, C, D = random.Random(), n.default_rng(), random.Random(0), n.default_rng(0)",
    },
    "computed": {"train.py": "import os; os.environ['HOME_OF_IT'] = os.getcwd()\nimport library"}
    | HOME,
    "data": {
        "train.py": LAST + "open('settings', 'w').write('22')",
        "library.py": "import pathlib; SIZE = pathlib.Path('settings').read_text()",
        "settings": "1",
    },
    "new file": {
        "train.py": LAST + "open('local.py', 'w').close()",
        "library.py": "try: import local\nexcept ImportError: pass",
    },
    "learning": {
        "train.py": "import importlib.util as u; u.find_spec('probed'); import library\n"
        "try: __import__('library.broken')\nexcept ValueError: print('broken')\n"
        "print(*(__import__(name).LOADER != library.os.getppid() for name in ('late', 'own')))",
        "site/library/__init__.py": "import os",
        "site/library/broken.py": "raise ValueError",
        "site/probed.py": "import os; os.getenv('RANK')",
        "site/late.py": COUNTS,
        "own.py": COUNTS,
        "learns": "",
    },
    "unseen integration": {
        "train.py": "import library" + IS_WARM,
        "site/library.py": COUNTS + "try: import trainer_hooks.lightning\nexcept ImportError: pass",
        "lightning.py": "raise ImportError",  # to save the time
        "named": "",
        "learns": "",
    },
    "nothing named": {"train.py": IS_WARM, "named": "", "learns": ""} | HOME,
    "missing": {"train.py": ""},
    "on the script's path": {"train.py": "import sys; sys.path.append('vendor'); import library"},
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    own = {"train.py": "import mine", "named": "mine"}
    projects = {source: own | {"mine.py": source} for source in (*UNSAFE, *FAILING)}
    projects |= {name: {"train.py": s + IS_WARM} | files for name, (s, files, _) in SAFE.items()}
    projects |= {name: {"train.py": s} | files for name, (s, files, _) in DIFFERENT.items()}
    folders = {name: tmp_path_factory.mktemp("project") for name in projects | OTHERS}
    for name, files in (projects | OTHERS).items():
        write(folders[name], {"named": "library", "site/it-1.dist-info/METADATA": ""} | files)
    command = [sys.executable, "-u", Path(__file__).with_name("preload_cases.py")]
    environment = os.environ | {"OMP_NUM_THREADS": "2", "PYTHONPATH": str(ROOT)}
    subprocess.run([*command, *folders.values()], env=environment, check=True, timeout=120)
    return lambda name: json.loads((folders[name] / "result.json").read_text())


def test_a_module_that_a_fork_would_get_wrong_is_named_and_dropped(results):
    for source, reason in UNSAFE.items():
        [said] = results(source)["said"] or [""]
        assert said.startswith("not preloading mine") and reason in said, source
        assert results(source)["is_spent"]


def test_a_missing_or_failing_module_is_an_error(results):
    for source, error in FAILING.items():
        assert error in results(source)["said"][0]
    assert "error: --preload library: no module library is" in results("missing")["said"][0]
    assert results("on the script's path")["said"][0].startswith("not preloading library")


def test_what_an_import_does_is_repeated_in_each_trainer(results):
    for name, (_, _, printed) in SAFE.items():
        assert results(name) == {"said": [], "printed": [f"{printed}\nTrue"] * 2, "is_spent": False}


def test_a_trainer_that_would_import_it_differently_starts_over(results):
    for name, (_, _, reason) in DIFFERENT.items():
        result = results(name)
        assert result["printed"] == ["starts over"] * 2 and result["is_spent"], name
        [said] = result["said"]
        assert reason in said


def test_only_a_librarys_unseeded_streams_differ_between_trainers(results):
    first, second = (printed.split() for printed in results("streams")["printed"])
    assert [a == b for a, b in zip(first, second, strict=True)] == [False, False, True, True]


def test_a_module_that_reads_a_computed_setting_is_left_to_the_trainer(results):
    assert "library reads HOME_OF_IT" in results("computed")["said"][0]


def test_a_file_that_a_module_has_read_must_stay_as_it_was(results):
    assert "settings has changed" in results("data")["said"][0] and results("data")["is_spent"]
    assert "local.py has changed" in results("new file")["said"][0]


def test_only_installed_modules_that_a_trainer_really_imported_are_learnt(results):
    assert results("learning")["printed"] == ["broken\nFalse False", "broken\nTrue False"]
    assert results("learning")["said"] == []


def test_new_fork_servers_are_bounded(results):
    assert "no more modules will be preloaded" in results("last setback")["said"][0]


def test_learning_takes_a_named_module_or_an_integration(results):
    assert results("unseen integration")["printed"] == ["False", "True"]
    assert results("nothing named")["printed"] == ["False", "False"]


COUNTED = "import os, posix\nLOADER = posix.getpid()\n"
JOB = {
    "train.py": """
import json, os, time
os.environ.update(json.load(open("settings.json")))
import mine, ranked, library
def later():
    import learnt
    return learnt
modules = (mine, ranked, library, later())
seen = dict(
    generation=int(os.environ["FTD_GENERATION"]), rank=os.environ["RANK"], ranked=ranked.RANK,
    version=mine.VERSION, home=library.HOME,
    warm=[each.__name__ for each in modules if each.LOADER != os.getpid()],
)
os.write(1, f"seen {json.dumps(seen)}\\n".encode())
while not os.path.exists(order := f"exit-{seen['generation']}"):
    time.sleep(0.02)
raise SystemExit(int(open(order).read() or 1))
""",
    "settings.json": '{"HOME_OF_IT": "here"}',
    "mine.py": COUNTED + "import atexit; atexit.register(os.write, 1, b'bye\\n'); VERSION = 1",
    "ranked.py": COUNTED + "RANK = os.environ.get('RANK')",
    "plugins/library.py": COUNTED + "HOME = os.environ.get('HOME_OF_IT')",
    # In the fork server, its import goes on until the test lets it end.
    "plugins/learnt.py": COUNTED
    + """
import sys, time
while "train.py" not in sys.orig_argv and not os.path.exists("enough"):
    os.close(os.open("learning", os.O_CREAT))
    import part
    del sys.modules["part"]
    time.sleep(0.02)
""",
    "plugins/part.py": "",
    "plugins/library-1.dist-info/METADATA": "",
}


def test_a_job_stays_right_and_becomes_warm_again(cluster):
    write(cluster.folder, JOB)
    options = ["--nproc-per-node", "2", "--preload", "mine", "--preload", "ranked"]
    launcher = cluster.spawn([*FTD_RUN, *options, "train.py"], "a")

    def seen(generation):
        def both():
            lines = [line for line in cluster.output("a").splitlines() if line.startswith("seen ")]
            found = [json.loads(line[5:]) for line in lines]
            found = [each for each in found if each["generation"] == generation]
            return len(found) == 2 and found

        ranks = cluster.wait(both, f"generation {generation}")
        assert all(each["ranked"] == each["rank"] and each["home"] == "here" for each in ranks)
        return ranks[0]

    def end(generation, code):
        (cluster.folder / "draft").write_text(str(code))
        (cluster.folder / "draft").rename(cluster.folder / f"exit-{generation}")

    assert seen(1)["warm"] == []  # the setting from the file made it start over
    cluster.wait_for_output("a", "trainers start warm again")
    end(1, 1)
    assert seen(2)["warm"] == ["mine", "library"]
    cluster.wait((cluster.folder / "learning").exists, "the fork server to learn")
    end(2, 2)
    cluster.wait_for_output("a", "generation 3")  # so it has reaped and killed meanwhile
    (cluster.folder / "enough").touch()
    assert seen(3)["warm"] == ["mine", "library", "learnt"]
    write(cluster.folder, {"mine.py": JOB["mine.py"].replace("VERSION = 1", "VERSION = 22")})
    end(3, 3)
    assert seen(4)["version"] == 22
    end(4, 0)
    assert launcher.wait(120) == 0
    output = cluster.output("a")
    for once in ("ranked reads RANK", "HOME_OF_IT is set before library", "mine.py has changed"):
        assert output.count(once) == 1, output
    assert output.rpartition("seen ")[2].count("bye") == 2


def test_a_module_that_ends_python_is_named(cluster):
    write(cluster.folder, {"train.py": "from mine import x", "mine.py": "import os; os._exit(7)"})
    assert cluster.spawn([*FTD_RUN, "--preload", "mine", "train.py"], "a").wait(120) == 1
    output = cluster.output("a")
    assert "--preload mine: importing mine.x ends Python (7)" in output, output
    assert "Traceback" not in output
