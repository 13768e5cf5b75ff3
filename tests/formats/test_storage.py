"""URLs other than S3's: local files, and file systems that misbehave or quote their login."""

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import records_of, write_tokens

from planfeed.executor import Loader
from planfeed.formats import PlanfeedError


class Quoting(fsspec.AbstractFileSystem):
    def __init__(self, **options):
        raise ValueError(f"cannot log in with {options}, that is {options['password']}")


class Hollow(MemoryFileSystem):
    """Its files have a size, and give no bytes."""

    protocol, reads = "hollow", 0

    def info(self, path):
        return {"name": path, "type": "file", "size": 100}

    def cat_file(self, path, start, end):
        Hollow.reads += 1
        assert Hollow.reads < 10
        return b""


@pytest.mark.parametrize(
    "options",
    [
        {"password": "SECRET"},
        {"password": 'SECRET "é" \\ SECRET'},
        {"token": "made-up-1", "password": "made-up-1-SECRET"},
        {"password": "x-y", "headers": {"X-Login": ["made-up-SECRET"]}},
    ],
)
def test_options_that_a_file_system_quotes_are_hidden(options):
    fsspec.register_implementation("quoting", Quoting)
    with pytest.raises(PlanfeedError, match="cannot log in with .*'password'") as caught:
        Loader("quoting://host/plan", storage={"options": options})
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize("password", ["SECRET", "SECRET/x", "x@SECRET/y"])
def test_a_password_in_a_data_set_s_url_is_refused_without_being_quoted(password):
    with pytest.raises(PlanfeedError, match="dataset: a login in the URL is not supported") as caught:
        records_of({"dataset": f"http://localhost:{password}@127.0.0.1:1/set"})
    assert "SECRET" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["file://", "file://localhost"])
@pytest.mark.parametrize(("name", "token"), [("?.jsonl", 1), ("b#1.jsonl", 2), ("c%20d.jsonl", 3)])
def test_a_file_url_is_read_to_its_end(tmp_path, start, name, token):
    for number, each in enumerate(["a", "b#1", "c d"], 1):
        write_tokens(f"data/{each}.jsonl", [[number]])
    assert records_of(f"{start}{tmp_path}/data/{name}") == [[token]]


def test_answers_without_a_byte_count_as_failures():
    fsspec.register_implementation("hollow", Hollow)
    with pytest.raises(PlanfeedError, match="after 3 tries: the answer ended early"):
        Loader("hollow://host/plan", storage={"retries": 2})
    assert Hollow.reads == 3
