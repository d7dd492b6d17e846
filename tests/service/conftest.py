import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.service.machines import Fleet
from tests.service.support import CHECKOUT, require, run


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    return tmp_path_factory.mktemp("dist")


@pytest.fixture(scope="session")
def built(dist):
    require(shutil.which("dpkg-deb") and os.path.exists("/usr/bin/python3"), "Debian with python3")
    build = [CHECKOUT / "packaging/build", "--output", dist]
    listing = run(*build, env={"PYTHON": sys.executable}, cwd=dist, timeout=500).stdout
    wheel, deb = map(Path, listing.splitlines())
    return SimpleNamespace(wheel=wheel, deb=deb)


@pytest.fixture
def fleet(tmp_path, dist):
    fleet = Fleet(tmp_path, dist)
    yield fleet
    fleet.close()
