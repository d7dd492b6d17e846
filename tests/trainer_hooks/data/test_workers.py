import multiprocessing
import os
import signal

import psutil
import pytest

from tests.trainer_hooks.data.samples import WorkerPids, open_in_worker, take_steps
from trainer_hooks.loader import ElasticLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def readers(loader, steps):
    return {pid for step in take_steps(loader, steps) for pid in step}


def test_the_same_workers_serve_every_epoch_and_seek_until_closed():
    loader = ElasticLoader(WorkerPids(), 4, 2, num_workers=2, worker_init_fn=open_in_worker)
    workers = readers(loader, 2)
    assert len(workers) == 2
    loader.advance()
    assert readers(loader, 6) == workers
    loader.close()
    assert not any(psutil.pid_exists(pid) for pid in workers)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_failed_read_can_be_retried(num_workers, tmp_path):
    mounted = tmp_path / "mounted"

    class Flaky(list):
        def __getitem__(self, index):
            if index == 2:
                mounted.stat()
            return index

    loader = ElasticLoader(Flaky(range(4)), 4, 2, shuffle=False, num_workers=num_workers)
    with pytest.raises(FileNotFoundError):
        take_steps(loader, 1)
    mounted.touch()
    assert take_steps(loader, 1) == [[0, 1, 2, 3]]
    loader.close()


@pytest.fixture
def trainer_handles_sigterm():
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    yield
    signal.signal(signal.SIGTERM, before)


@pytest.mark.usefixtures("trainer_handles_sigterm")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_worker_survives_the_schedulers_sigterm_but_not_the_trainers(start_method):
    loader = ElasticLoader(
        WorkerPids(),
        4,
        num_workers=1,
        worker_init_fn=open_in_worker,
        multiprocessing_context=start_method,
    )
    (pid,) = readers(loader, 1)
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])

    scheduler = multiprocessing.get_context("fork").Process(
        target=os.kill, args=(pid, signal.SIGTERM)
    )
    scheduler.start()
    scheduler.join()
    assert readers(loader, 10) == {pid}

    (worker,) = [child for child in multiprocessing.active_children() if child.pid == pid]
    worker.terminate()
    worker.join(timeout=60)
    assert worker.exitcode == 0
    loader.close()
