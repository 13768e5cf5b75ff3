"""`storage` is checked as the rest of a config is, but its errors quote nothing that may be a secret."""

import pytest

from planfeed.formats import PlanfeedError
from planfeed.formats.storage.settings import storage_from
from planfeed.planner import build_plan


@pytest.mark.parametrize(("text", "meant"), [("1", True), (0, False), ("Yes", True), ("false", False)])
def test_a_switch_may_come_from_the_environment(monkeypatch, text, meant):
    monkeypatch.setenv("SWITCH", f"{text}\n")
    assert storage_from({"anonymous": text}).anonymous is meant
    assert storage_from({"anonymous": "${SWITCH}"}).anonymous is meant


def test_options_reach_a_library_as_they_are_given():
    login = object()
    assert storage_from({"options": {"token": login}, "retries": None}).options["token"] is login


@pytest.mark.parametrize(
    ("storage", "error"),
    [
        ({"anonymous": "SECRET"}, "storage.anonymous: expected true or false"),
        ({"credentials": "SECRET"}, "storage.credentials: .*environment"),
        ({"region": ["SECRET"]}, "storage.region: expected text"),
        ({"options": "SECRET"}, "storage.options: expected keys and values"),
        ({"options": {"token": b"SECRET"}}, "storage.options.token: expected text"),
        ({"SECRET": None}, "storage: unknown key"),
    ],
)
def test_an_error_names_the_key_and_not_the_value(storage, error):
    with pytest.raises(PlanfeedError, match=error) as caught:
        build_plan({"storage": storage}, None)
    assert "SECRET" not in str(caught.value)
