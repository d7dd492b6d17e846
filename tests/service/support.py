import os
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PATIENCE_S = 120


def require(available, what):
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return available


def run(*command, check=True, timeout=PATIENCE_S, **options):
    """Without the variable that would let an installed ftd find the checkout."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env.update(options.pop("env", {}))
    command = [*map(str, command)]
    done = subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=timeout, check=False, **options
    )
    assert done.returncode == 0 or not check, f"{command}\n{done.stdout}{done.stderr}"
    return done
