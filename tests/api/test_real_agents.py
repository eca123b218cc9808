"""Real Claude Code and Codex against the scripted model.

Both contact their makers when they can, so these run only where loopback is the one network interface:

    unshare --net sh -c 'ip link set lo up && pytest -m long tests/api/test_real_agents.py'
"""

import json
import os
import re
import shutil
import socket
import subprocess

import pytest
from matplotlib.image import imsave

from tests.api.scripted import Api, call
from tests.api.templates import TEMPLATES
from tests.cli.remote import listening

pytestmark = pytest.mark.long
TASK = "MAIN: look at the picture"
SUBTASK = "SUBTASK: count the files"
NOTE = "You are unable to process this image" if "GLM-5.2" in TEMPLATES else "The image was left out"


class Session:
    """A scripted model on a port, and a scratch home with a picture in it."""

    def __init__(self, home):
        self.home = home
        self.picture = home / "picture.png"
        imsave(self.picture, [[0, 1], [1, 0]])
        (home / "notes.txt").write_text("High tide at six")
        template = "GLM-5.2" if "GLM-5.2" in TEMPLATES else "glm"
        self.api = Api(home / "model", template, 10**6, default_chat_template_kwargs={"clear_thinking": False})
        self.turns = []  # Of the main agent: each prompt, and what the model said.
        self.other_prompts = []
        self.statuses = []

    def run(self, program, arguments, steps, environment):
        """`steps`: what the model says in each turn of the main agent. Returns what the program printed."""
        if not (path := shutil.which(program)):
            pytest.skip(f"{program} is not installed")
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            pytest.skip("there is a network besides loopback")
        generate = self.api.backend.generate

        def answering(request):
            prompt = self.api.tokenizer.decode(request.prompt.tolist(), skip_special_tokens=False)
            is_main = (
                prompt.startswith(self.turns[0][0][:-30]) if self.turns else TASK in prompt and "<tools>" in prompt
            )
            if is_main:
                step = steps[len(self.turns)]
                said = "Next.</think>" + (step(prompt) if callable(step) else step)
                self.turns.append((prompt, said))
            else:
                said = "Easy.</think>There are 42 files."
                self.other_prompts.append(prompt)
            self.api.say(said, runs=[16])
            return generate(request)

        async def noting_statuses(scope, receive, send):
            async def noting(message):
                if message["type"] == "http.response.start" and scope["method"] == "POST":
                    self.statuses.append(message["status"])
                await send(message)

            await self.api.app(scope, receive, noting)

        self.api.backend.generate = answering
        with listening(noting_statuses) as url:
            variables = {"HOME": str(self.home), "PATH": os.environ["PATH"]} | environment(url)
            done = subprocess.run(
                [path, *arguments], cwd=self.home, env=variables, input="", capture_output=True, text=True, timeout=300
            )
        assert done.returncode == 0 and set(self.statuses) == {200}, done.stdout + done.stderr
        assert len(self.turns) == len(steps)
        for (prompt, said), (following, _) in zip(self.turns, self.turns[1:], strict=False):
            assert following.startswith(prompt + said)  # So the prefix cache would hold all of the turn before.
        return done.stdout


def test_claude_code_reads_an_image_and_goes_on(tmp_path):
    session = Session(tmp_path)
    steps = [call("Read", file_path=session.picture), call("Read", file_path=tmp_path / "notes.txt")]
    steps += [call("Read", file_path=tmp_path / "absent.txt"), "All done."]

    def environment(url):
        models = {f"ANTHROPIC_DEFAULT_{size}_MODEL": "m" for size in ("HAIKU", "SONNET", "OPUS")}
        return models | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "unused", "ANTHROPIC_MODEL": "m"}

    assert "All done." in session.run("claude", ["--print", TASK], steps, environment)
    assert NOTE in session.turns[1][0] and "High tide at six" in session.turns[2][0]


@pytest.mark.parametrize("second_version", [False, True])
def test_codex_views_an_image_runs_a_sub_agent_and_goes_on(tmp_path, second_version):
    session = Session(tmp_path)

    def named(prompt, tool):
        return re.search(rf'"name": "(\w*{tool})"', prompt)[1]

    def spawn(prompt):
        own = {"task_name": "counter", "fork_turns": "none"} if second_version else {}
        return call(named(prompt, "spawn_agent"), message=SUBTASK, **own)

    def wait(prompt):
        own = {} if second_version else {"targets": json.dumps(re.findall(r'"agent_id": ?"([\w-]+)"', prompt)[-1:])}
        return call(named(prompt, "wait_agent"), timeout_ms=60000, **own)

    def environment(url):
        (tmp_path / ".codex").mkdir()
        (tmp_path / ".codex/config.toml").write_text(
            f"""
            model = "m"
            model_provider = "braid"
            model_context_window = 1000000
            features.multi_agent_v2 = {json.dumps(second_version)}
            model_providers.braid = {{name = "Braid", base_url = "{url}/v1", wire_api = "responses"}}
            """
        )
        return {}

    steps = [call("view_image", path=session.picture), spawn, wait, "All done."]
    assert "All done." in session.run("codex", ["exec", "--skip-git-repo-check", TASK], steps, environment)
    assert NOTE in session.turns[1][0] and "There are 42 files." in session.turns[-1][0]
    assert any(SUBTASK in prompt for prompt in session.other_prompts)
