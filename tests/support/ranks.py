"""Real ranks: processes that meet through a file, and talk through gloo on the loopback interface."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from planfeed.formats import PlanfeedError
from support import ROOT, as_lists

LOCAL_CPU = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}

# One import for all the ranks of all the tests.
multiprocessing.set_forkserver_preload(["planfeed.executor.torch", "torch.distributed.checkpoint"])


def described(batches):
    """All that a trainer can see of each batch."""
    return [(as_lists(batch), vars(batch)) for batch in batches]


def worker_error(data_loader):
    """The message of the PlanfeedError that a DataLoader's first batch brings."""
    with pytest.raises(PlanfeedError) as caught:
        next(iter(data_loader))
    for worker in multiprocessing.active_children():  # Left to itself, each takes five seconds to go.
        worker.terminate()
        worker.join()
    return str(caught.value)


def on_ranks(count, function, *arguments):
    """What `function(*arguments)` returns on each rank."""
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name).resolve()
        torch.multiprocessing.start_processes(
            _rank, (count, folder, function, arguments), count, start_method="forkserver"
        )
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(count)]


def _rank(rank, count, folder, function, arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    os.environ.update(LOCAL_CPU, MASTER_ADDR="127.0.0.1", **{name: str(n) for name, n in place.items()})
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), timedelta(seconds=120), count, rank)
    (folder / str(rank)).write_bytes(pickle.dumps(function(*arguments)))
    dist.barrier()
    dist.destroy_process_group()


def example(name, *arguments, ranks=None):
    """Run an example, under torchrun if it has `ranks`, and return what it prints."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        meeting = Path(folder).resolve()
        command = [ROOT / "examples" / name, *arguments]
        if ranks:  # Files, because the TCP store would listen on every interface.
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
            launcher += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={meeting}/a"]
            command = [*launcher, *command, f"--init-method={meeting.as_uri()}/b"]
        done = subprocess.run(
            [sys.executable, *map(str, command)],
            capture_output=True,
            text=True,
            env=os.environ | LOCAL_CPU | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        )
    assert done.returncode == 0, done.stderr
    return done.stdout
