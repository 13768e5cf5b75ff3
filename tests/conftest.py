import os
import signal
from unittest import mock

import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# A job that a shell starts in the background ignores Ctrl-C, and so would each process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

NEEDS_A_SERVER = {"s3", "scheduler"}  # fixtures


def pytest_collection_modifyitems(items):
    for item in items:
        if NEEDS_A_SERVER.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, as a process that no launcher started."""
    monkeypatch.chdir(tmp_path)
    for name in ("RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def s3():
    from support import buckets  # here, so that tests without a server need no botocore

    with buckets.s3_server() as server:
        yield server


@pytest.fixture
def bucket(s3):
    from support import buckets

    with buckets.Bucket(s3) as bucket:
        yield bucket


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """The address of a Dask cluster of two worker processes."""
    import dask
    from distributed import LocalCluster

    patience = 600  # seconds. The scheduler shares this process, and on a busy machine answers late.
    with (
        mock.patch("planfeed.tools.commands.config_options._CONNECT_SECONDS", patience),
        dask.config.set({f"distributed.comm.timeouts.{name}": f"{patience}s" for name in ("connect", "tcp")}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # It serves HTTP even without a dashboard.
            local_directory=tmp_path_factory.mktemp("dask"),
        ) as cluster,
    ):
        yield cluster.scheduler_address
