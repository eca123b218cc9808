"""The key file, as people write it and as it looks while it is being written."""

import asyncio

import pytest
from starlette.datastructures import Headers

from braid.api import keys as key_file
from braid.api.backend import Unavailable
from braid.api.errors import ApiError
from braid.api.keys import Keys
from braid.config import Config, ConfigError

TEXT = "# API keys\n#retired\n  # former\n\nsk-bob   # Bob Ünal\nsk-a#b\t#\nsk-last"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(key_file, "SETTLE_S", 0.05)
    (file := tmp_path / "keys").write_text("sk-first\n")
    return file


def keys_of(file, strict=False):
    return Keys(Config(model="m", api_key_file=str(file)), strict=strict)


async def name_of(keys, key):
    """None if it is refused."""
    try:
        return await keys.check(Headers({"authorization": f"Bearer {key}"}))
    except ApiError as error:
        assert error.status == 401


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_comments_are_not_keys_and_one_after_a_key_is_its_name(file, encoding, newline):
    file.write_text(TEXT, encoding, newline=newline)
    keys = keys_of(file)
    assert asyncio.run(name_of(keys, "sk-bob")) == "Bob Ünal"
    for key in ("sk-a#b", "sk-last"):
        assert asyncio.run(name_of(keys, key)).startswith("key-")
    for text in ("# API keys", "#", "#retired", "retired", "# former", "sk-bob   # Bob Ünal", "sk-a", ""):
        assert asyncio.run(name_of(keys, text)) is None


@pytest.mark.parametrize("line", ["API keys", "keys:", "[keys]", "//sk-old", ";sk-old", "----", "sk-\u200bnew"])
def test_any_other_line_fails_the_check_but_locks_nobody_out_of_a_running_or_restarted_ingress(file, line, caplog):
    running = keys_of(file)
    file.write_text(f"sk-first\n{line}\n")
    with pytest.raises(ConfigError, match="line 2: write"):
        keys_of(file, strict=True)
    for keys in (running, keys_of(file)):
        assert asyncio.run(name_of(keys, "sk-first"))
        assert asyncio.run(name_of(keys, line.encode().decode("latin-1"))) is None
    assert caplog.text.count("line 2") == 2 and "sk-" not in caplog.text


def test_a_name_in_a_windows_code_page_locks_nobody_out(file):
    running = keys_of(file)
    file.write_text("sk-first # first\nsk-new # José\n", "cp1252")
    for keys in (running, keys_of(file, strict=True)):
        assert [asyncio.run(name_of(keys, key)) for key in ("sk-first", "sk-new")] == ["first", "Jos\ufffd"]


def test_the_log_says_once_why_the_file_cannot_be_read(file, caplog):
    keys = keys_of(file)
    file.unlink()
    for _ in range(2):
        with pytest.raises(Unavailable):
            asyncio.run(name_of(keys, "sk-first"))
    assert caplog.text.count("No such file") == 1


def test_a_file_of_comments_alone_is_refused(file):
    file.write_text("# sk-old\n")
    with pytest.raises(ConfigError, match="holds no key"):
        keys_of(file)


def test_a_file_in_the_middle_of_a_write_admits_no_prefix_and_refuses_no_key(file):
    async def scenario():
        keys = keys_of(file)
        file.write_text("sk-")
        callers = asyncio.gather(*(name_of(keys, key) for key in ("sk-", "sk-first", "sk-new")))
        await asyncio.sleep(0)
        file.write_text("sk-first # first\nsk-new # new")
        return await callers

    assert asyncio.run(scenario()) == [None, "first", "new"]


def test_a_write_that_failed_admits_no_prefix_however_long_it_stays(file):
    keys = keys_of(file)
    file.write_text("sk-other\nsk-new")
    assert asyncio.run(name_of(keys, "sk-new"))
    for cut in ("sk-f", "sk-n"):
        file.write_text(f"sk-other\n{cut}")
        assert [asyncio.run(name_of(keys, cut)) for _ in range(2)] == [None, None]


def test_a_last_key_that_starts_like_another_outlives_an_edit_of_other_lines(file):
    file.write_text("user10\nuser1")
    keys = keys_of(file)
    file.write_text("user11\nuser10\nuser1")
    assert asyncio.run(name_of(keys, "user1"))
