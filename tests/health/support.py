"""A real daemon whose driver, kernel log and sysfs are the test's own."""

import json

import psutil

from tests.cli.support import status_at, until


def health_table(folder, **settings):
    """Makes the kernel log and the sysfs folder, and gives the TOML that names them."""
    (folder / "kernel.log").touch()
    (folder / "infiniband").mkdir(exist_ok=True)
    paths = {"kernel_log": str(folder / "kernel.log"), "infiniband": str(folder / "infiniband")}
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in (paths | settings).items())
    return "[metrics]\nenabled = false\n[health]\n" + "".join(lines)


def set_port(folder, name, state="4: ACTIVE", rate="400 Gb/sec (4X NDR)", link_downed=0):
    port = folder / "infiniband" / name / "ports" / "1"
    (port / "counters").mkdir(parents=True, exist_ok=True)
    for file, value in ("state", state), ("rate", rate), ("counters/link_downed", link_downed):
        (folder / "draft").write_text(f"{value}\n")
        (folder / "draft").replace(port / file)


class WatchedHost:
    def __init__(self, shell, driver=None, name="a", seed=None, tables="", **settings):
        self.shell, self.driver, self.name = shell, driver, name
        self.folder = shell.folder / name
        self.folder.mkdir(exist_ok=True)
        self.socket, self.config = self.folder / "ftd.sock", self.folder / "ftd.toml"
        (shell.folder / "key").write_text("ab" * 32)
        (shell.folder / "key").chmod(0o600)
        seeds = [f"127.0.0.1:{seed.sees(seed.name).address[1]}"] if seed else []
        self._head = (
            f'node_name = "{name}"\nstate_file = "state"\n[cluster]\nkey_file = "../key"\n'
            f'bind = "127.0.0.1:0"\nseeds = {json.dumps(seeds)}\n'
        )
        self.configure(tables, **settings)

    def configure(self, tables="", **settings):
        settings = {"interval": 0.05, "sustain": 0.3} | settings
        self.config.write_text(self._head + health_table(self.folder, **settings) + tables)

    def start(self, *flags, gpus=True, **options):
        shared = dict(self.shell.env)
        self.shell.env |= self.driver.env if self.driver else {}
        self.process = self.shell.start(
            "daemon", "--config", self.config, "--socket", self.socket, *flags, **options
        )
        self.shell.env = shared
        until(lambda: self.health and (self.health.gpus or not (gpus and self.driver)))
        return self

    @property
    def health(self):
        assert self.process.poll() is None, self.process.stderr.read()
        return (status := status_at(self.socket)) and status.health

    def sees(self, name):
        return next((host for host in status_at(self.socket).hosts if host.name == name), None)

    def becomes(self, level, reason=""):
        def matching():
            health = self.health
            return health and health.level == level and reason in health.reason and health

        return until(matching)

    def warns(self, text):
        until(lambda: any(text in warning for warning in self.health.warnings))

    def polls_again(self):
        target = self.driver.state.polls + 12  # two thorough polls
        until(lambda: self.driver.state.polls >= target)

    def children(self):
        return psutil.Process(self.process.pid).children()

    def log(self, *lines):
        with (self.folder / "kernel.log").open("a") as file:
            file.writelines(f"{line}\n" for line in lines)

    def undrain(self):
        self.shell.out("undrain", self.name, "--socket", self.socket)

    def kill(self):
        self.process.kill()
        self.process.wait()
