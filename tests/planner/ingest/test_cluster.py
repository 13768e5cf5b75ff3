"""Ingest as the tasks of an executor: threads, processes, and a Dask cluster on loopback."""

import multiprocessing
import os
import shutil
import signal
import socket
import threading
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import yaml
from distributed import Client
from support import chats, files_of, numbered, write_jsonl, write_megatron
from support import data_files as write
from support.commands import call

from planfeed.formats import PlanfeedError
from planfeed.planner import build_lock, build_plan

CONFIG = {
    "seq_len": 32,
    "global_batch_size": 2,
    "tokenizer": "tok",
    "sources": {
        "web": {"files": "web/*.jsonl", "preprocess": "watch:note"},
        "pile": "pile.idx",
        "chat": {"files": "chat.jsonl", "chat_template": "chat.jinja"},
    },
}
# Notes each process that loads it. The first to meet the file `trap` moves it, and waits to be killed.
WATCH = """
import os, pathlib, time
here = pathlib.Path(__file__).parent
with open(here / "loads", "a") as file:
    print(os.getpid(), file=file)

def note(record):
    try:
        if record["text"].count("fox") == 150:  # beyond those in which columns are looked for
            os.rename(here / "trap", here / f"caught-{os.getpid()}")
            time.sleep(3600)
    except FileNotFoundError:
        pass
    return record
"""


@pytest.fixture
def local():
    """The plan that ingest in this process gives. The store is then emptied."""
    chats.write_tokenizer("qwen", "tok")
    for number in range(8):  # The first takes longest.
        texts = [f"the {number} fox " * n for n in range(20 if number else 160)]
        write_jsonl(f"web/{number}.jsonl", [{"text": text} for text in texts])
    write_megatron("pile", [[record] for record in numbered(range(1, 40))])
    write_jsonl("chat.jsonl", [{"messages": chats.chat("hello", f"hi {n}")} for n in range(9)])
    write.save("chat.jinja", chats.template_of("qwen"))
    write.save("watch.py", WATCH)
    write.save("run.yaml", yaml.safe_dump(CONFIG))
    build_plan("run.yaml", "local")
    shutil.rmtree(".planfeed")
    Path("loads").unlink()
    return files_of("local")


def processes(method):
    return ProcessPoolExecutor(2, multiprocessing.get_context(method))


@contextmanager
def killing_the_trapped():
    """Set the trap, and kill the one process that meets it, however long that takes."""
    is_over = threading.Event()

    def kill():
        while not (caught := list(Path().glob("caught-*"))):
            assert not is_over.wait(0.02), "No process met the trap."
        os.kill(int(caught[0].name.removeprefix("caught-")), signal.SIGKILL)

    Path("trap").touch()
    with ThreadPoolExecutor() as pool:
        killing = pool.submit(kill)
        try:
            yield
        finally:
            is_over.set()
        killing.result()


@pytest.mark.parametrize("kind", ["threads", "fork", "spawn"])
def test_any_executor_gives_the_local_plan_and_loads_once_a_process(local, kind):
    reports = []
    with ThreadPoolExecutor(3) if kind == "threads" else processes(kind) as executor:
        build_plan("run.yaml", "plan", executor=executor, progress=lambda *report: reports.append(report))
    assert files_of("plan") == local
    loads = Path("loads").read_text().split()[1:]  # after the planner's own
    assert len(loads) == len(set(loads)) > 0
    assert (str(os.getpid()) in loads) == (kind == "threads")
    _, done, total = [report for report in reports if report[0] == "ingest"][-1]
    assert done == total


def test_a_pool_that_loses_a_process_says_so_and_the_next_run_goes_on(local):
    with processes("fork") as executor:
        executor.submit(int).result()  # Fork before there are other threads.
        with killing_the_trapped(), pytest.raises(PlanfeedError, match="A worker died.*run again"):
            build_plan("run.yaml", "plan", executor=executor)
    build_plan("run.yaml", "plan")
    assert files_of("plan") == local
    assert list(Path(".planfeed/drafts").iterdir()) == []


def test_a_broken_pool_is_left_to_fail_its_other_tasks(local):
    """It fails them one by one, and Python 3.11's stops halfway, with its processes alive, if it cannot."""
    futures = []

    class Breaking(Executor):
        def submit(self, task):
            futures.append(Future())
            if len(futures) == 1:
                futures[0].set_exception(BrokenExecutor())
            return futures[-1]

    with pytest.raises(PlanfeedError, match="A worker died"):
        build_lock("run.yaml", executor=Breaking())
    assert [future.cancelled() for future in futures] == [False] * 10


def test_dask_gives_the_local_plan_though_a_worker_is_killed(local, scheduler):
    with killing_the_trapped():
        assert call("plan", "run.yaml", "--scheduler", scheduler, "-o", "plan").code == 0
    assert files_of("plan") == local
    # Neither the next test nor the cluster's end should meet a worker that is half started.
    with Client(scheduler, set_as_default=False) as client:
        client.wait_for_workers(2)


def test_the_cluster_listens_on_loopback_alone(scheduler):
    sockets = []
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # It has ended, or is ending.
            sockets += process.net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_dask_writes_the_local_lock(local, scheduler):
    assert call("ingest", "run.yaml", "--scheduler", scheduler).code == 0
    lock = Path("run.lock").read_bytes()
    shutil.rmtree(".planfeed")
    build_lock("run.yaml")
    assert Path("run.lock").read_bytes() == lock


def test_dask_keeps_the_shards_of_a_run_in_flight(scheduler):
    shutil.copytree(Path(__file__).parents[2] / "corrected", ".", dirs_exist_ok=True)
    answer = call("plan", "run.yaml", "-o", "new", "--keep", "plan:4", "--scheduler", scheduler)
    assert "mapped: ingest noted 1 files that keep an older shard" in answer.out


def test_a_bad_file_gets_the_local_message(local, scheduler):
    for number in 3, 6:
        write.save(f"web/{number}.jsonl", '{"text": "good"}\n{"text": \n')
    here = call("ingest", "run.yaml")
    assert here.code == 2
    assert "3.jsonl, line 2" in here.err
    assert call("ingest", "run.yaml", "--scheduler", scheduler) == here


class Elsewhere(ThreadPoolExecutor):
    """Its tasks see the files as `change` leaves them."""

    def __init__(self, change):
        super().__init__(1, initializer=change)


def test_workers_need_neither_the_tokenizer_nor_the_template(local):
    with Elsewhere(lambda: (shutil.rmtree("tok"), os.remove("chat.jinja"))) as executor:
        build_plan("run.yaml", "plan", executor=executor)
    assert files_of("plan") == local


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: shutil.rmtree(".planfeed"), "does not see .* shared file system"),
        (lambda: os.remove("chat.jsonl"), "does not see .*chat.jsonl. Put the data in a bucket"),
        (lambda: write.save("watch.py", WATCH + "# edited"), "another text of `preprocess: watch:note`"),
    ],
)
def test_a_worker_that_sees_other_files_is_refused(local, change, message):
    with Elsewhere(change) as executor, pytest.raises(PlanfeedError, match=message):
        build_lock("run.yaml", executor=executor)


def test_a_worker_whose_tokenizer_gives_other_ids_is_refused(local, monkeypatch):
    def another_release():
        monkeypatch.setattr("planfeed.planner.tokenizer.load._encode_bytes", lambda texts: (None, ids))

    ids = write.joined([[1, 2]])
    with Elsewhere(another_release) as executor, pytest.raises(PlanfeedError, match="gets other ids"):
        build_lock("run.yaml", overrides={"tokenizer": "bytes"}, executor=executor)


def test_a_scheduler_that_does_not_answer_is_named(local, monkeypatch):
    monkeypatch.setattr("planfeed.tools.commands.config_options._CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:  # Held, so that no other test's server takes the port.
        closed.bind(("127.0.0.1", 0))
        for address in f"tcp://127.0.0.1:{closed.getsockname()[1]}", "nonsense://127.0.0.1":
            answer = call("ingest", "run.yaml", "--scheduler", address)
            assert answer.code == 2
            assert f"no Dask scheduler answers at {address}" in answer.err
    with pytest.raises(PlanfeedError, match="get_executor"):
        build_lock("run.yaml", executor="tcp://127.0.0.1:1")
