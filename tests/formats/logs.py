"""A small log in several forms, and the values that it holds."""

import json
from pathlib import Path

import pandas as pd

from rlpolicy.formats.reading import read_episodes

CLEAN = "episode,obs_0,obs_1,action,reward,done\n1,0.5,-2,1,1234.5,False\n1,1.25,3,0,-1,True\n2,4,5,1,0.25,True\n"
ANSWER = [([[0.5, -2], [1.25, 3]], [1, 0], [1234.5, -1], True), ([[4, 5]], [1], [0.25], True)]
HEADER, *LINES = CLEAN.splitlines(keepends=True)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
RECORDS = [
    {"episode": 1, "obs": [0.5, -2], "action": 1, "reward": 1234.5, "done": False},
    {"episode": 1, "obs": [1.25, 3], "action": 0, "reward": -1, "done": True},
    {"episode": 2, "obs": [4, 5], "action": 1, "reward": 0.25, "done": True},
]
JSON = "".join(json.dumps(record) + "\n" for record in RECORDS)
FRAME = pd.DataFrame(RECORDS)


def read(content, schema=None, **options):
    Path("log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_episodes("log", schema, **options)


def values(episodes):
    return [(e.obs.tolist(), e.actions.tolist(), e.rewards.tolist(), e.terminated) for e in episodes]
