"""Starting from a checkpoint that a test has edited."""

import json


def start(rank, folder, **settings):
    return rank.runner(folder, kv_cache_tokens=256, **settings)


def edit_config(**fields):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    return edit
