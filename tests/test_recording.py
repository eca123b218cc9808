import asyncio
import json
import threading
from contextlib import aclosing, suppress
from pathlib import Path

import pytest

from braid import recording
from braid.api.backend import Unavailable
from braid.config import ConfigError
from braid.protocol import Output, Request, packed
from braid.recording import Recorder, read
from tests.recordings import written
from tests.serving.server import wait_until

SAMPLE = Path(__file__).parent / "cli/samples/recording-1.jsonl"
LENGTHS = [(38, 1), (262, 1), (104, 8), (126, 1), (510, 1), (510, 1), (608, 23), (684, 21)]  # In order of arrival.
PROMPT = list(range(1000, 1200))


def serve(recorder, prompt, script=(2, 3), take=None, **fields):
    """The sizes of the outputs that came through. An exception in `script` is raised."""

    async def engine():
        for item in script:
            if isinstance(item, Exception):
                raise item
            yield Output("id", [7] * item, cached_tokens=64)

    async def client():
        sizes = []
        async with aclosing(recorder.watch(Request("id", packed(prompt), 8, **fields), engine())) as outputs:
            async for output in outputs:
                sizes.append(len(output.tokens))
                if len(sizes) == take:
                    break
        return sizes

    return asyncio.run(client())


def test_a_record_has_lengths_and_only_the_blocks_that_are_new(tmp_path):
    recorder = Recorder(str(tmp_path), b"key")
    assert serve(recorder, PROMPT) == [2, 3]
    serve(recorder, [0])
    with suppress(Unavailable):
        serve(recorder, PROMPT, script=[Unavailable("The queue is full")])
    assert serve(recorder, PROMPT[:130] + [5] * 130, take=1) == [2]
    first, second = written(tmp_path, 2)
    assert (first.prompt_tokens, first.output_tokens, first.cached_tokens, first.after) == (200, 5, 64, None)
    assert (second.prompt_tokens, second.output_tokens, second.after) == (260, 2, first.blocks[1])
    assert (len(first.blocks), len(second.blocks), len({*first.blocks, *second.blocks})) == (3, 2, 5)


def test_marks_match_only_under_one_key_and_salt_and_nothing_else_of_a_request_is_kept(tmp_path):
    hashes = []
    for index, (key, salt) in enumerate([(b"a", ""), (b"a", ""), (b"b", ""), (b"a", "secret")]):
        folder = tmp_path / str(index)
        serve(Recorder(str(folder), key), PROMPT, cache_salt=salt, session_id="secret")
        hashes.append(written(folder, 1)[0].blocks)
        [file] = folder.iterdir()
        assert json.loads(file.read_text()).keys() == json.loads(SAMPLE.read_text().splitlines()[0]).keys()
        assert "secret" not in file.read_text()
    assert hashes[0] == hashes[1] and len({*hashes[1], *hashes[2], *hashes[3]}) == 9


def test_a_disk_that_hangs_or_fails_costs_no_request(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    assert serve(Recorder(str(tmp_path / "file/under"), b"key"), PROMPT) == [2, 3]
    wait_until(lambda: "stopped recording" in caplog.text, 30, "the error")

    released = threading.Event()
    monkeypatch.setattr(recording, "BACKLOG", 2)
    monkeypatch.setattr(Path, "mkdir", lambda *_, **__: released.wait())
    recorder = Recorder(str(tmp_path), b"key")
    assert [serve(recorder, PROMPT) for _ in range(4)] == [[2, 3]] * 4
    assert "lacks 2 requests" in caplog.text
    released.set()
    assert len(written(tmp_path, 2)) == 2


def test_the_version_1_sample_opens_however_it_was_saved(tmp_path):
    records, text = read(SAMPLE), SAMPLE.read_text()
    assert [(one.prompt_tokens, one.output_tokens) for one in records] == LENGTHS
    for encoding in ("utf-8-sig", "utf-16"):
        (file := tmp_path / "saved.jsonl").write_bytes(("\n" + text.replace("\n", " \r\n\r\n")).encode(encoding))
        assert read(file) == records


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_recording_cut_anywhere_keeps_its_whole_records(tmp_path, encoding):
    first, second, *_ = SAMPLE.read_text().splitlines(keepends=True)
    one, two, data = (text.encode(encoding) for text in (first, first + second.rstrip(), first + second))
    for length in range(len(one), len(data) + 1):
        (file := tmp_path / "cut.jsonl").write_bytes(data[:length])
        assert len(read(file)) == 1 + (length >= len(two))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version":1', '"version":2', "its version is 2"),
        ('"version":1,', "", "missing required field `version`"),
        ('"prompt_tokens":', '"prompt_tokens":-', "prompt_tokens"),
        ('"blocks":[', '"blocks":[' + '"00",' * 99, "more than prompt_tokens"),
        ("}", "", "not a record"),
    ],
)
def test_a_bad_line_is_named(tmp_path, old, new, cause):
    lines = SAMPLE.read_text().splitlines()
    lines[1] = lines[1].replace(old, new)
    (file := tmp_path / "bad.jsonl").write_text("\n".join(lines))
    with pytest.raises(ConfigError, match=rf"bad\.jsonl, line 2: .*{cause}"):
        read(file)
