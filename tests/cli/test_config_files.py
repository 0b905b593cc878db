import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlpolicy as rp
from rlpolicy.cli.parser import read_command_line
from rlpolicy.yaml_files import dump_yaml, parse_yaml

CLEAN = "total_steps: 1000 # café\nmodel:\n  class_path: PPO\n  init_args:\n    lr: 0.0003\ndata:\n  env: CartPole-v1\n"
SETTINGS = {"total_steps": 1000, "model": {"class_path": "PPO", "lr": 0.0003}, "data": {"env": "CartPole-v1"}}


def read(content, *flags):
    Path("a.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_command_line([*flags, "--config", "a.yaml"]).settings


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[
            ("3e-4", 0.0003),
            ("1e6", 10**6),
            ("2.5E+6", 2_500_000),
            ("1_000_000", 10**6),
            ("1.0", 1.0),
            ("-.5", -0.5),
            ("-1e-3", -0.001),
        ],
        *[("010", 10), ("1:30", "1:30"), ("no", "no"), ("True", True), ("None", None), ("'1e6'", "1e6")],
        *[("1e30", 1e30), ("-.inf", -math.inf), ("2026-01-01", "2026-01-01"), ("[1e2, 50%]", [100, "50%"])],
    ],
)
def test_a_value_means_the_same_in_a_file_and_in_a_flag(text, value):
    for settings in (
        read(f"data.env_kwargs.x: {text}"),
        read_command_line(["--data.env_kwargs.x", text]).settings,
    ):
        found = settings["data"]["env_kwargs"]["x"]
        assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    "content",
    [
        *[CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")],
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\xa0"),
        f"---\n{CLEAN}...\n",
        "total_steps: 1e3\nenv: CartPole-v1\nmodel: PPO\nmodel.lr: 3e-4\ntrainer:\n",
        "fit:\n  trainer: {total_steps: 1_000}\n  model: {<<: {lr: 3e-4}, class_path: PPO}\n  data: {env: CartPole-v1}",
        '{\n\t"total_steps": 1000,\n\t"model": {"class_path": "PPO", "lr": 3e-4},\n\t"data": {"env": "CartPole-v1"}}',
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(content):
    assert read(content) == SETTINGS


def test_flags_win_wherever_they_stand():
    assert read(CLEAN, "--model.init_args.lr=1", "--model", "PPO")["model"] == {"class_path": "PPO", "lr": 1}


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("- 1", "holds"),
        ("model:\n\tlr: 1", "line 2.*not tabs"),
        ("```yaml\nenv: A\n```", "backticks"),
        ("data: {env: [", "line 1"),
        ("total_steps: 1\ntotal_steps: 2", "line 2: 'total_steps' is given twice"),
        ("env: A\ndata: {env: B}", "data.env twice"),
        ("data: CartPole-v1", "data must hold options"),
        ("a: !!python/object/apply:os.getcwd []", "constructor"),
        ("a: !!binary YQ==", "constructor"),
        ("a: !!int x", "Cannot read"),
        ("env: café".encode("cp1252"), "not UTF-8"),
        ("a: " + "[" * 100_000, "limits"),
        ("a: &a [*a]", "limits"),
        ("a." * 100 + "a: 1", "levels"),
        (BOMB, "limits"),
        ("#" * 300_000, "256 KB"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_broken_file_is_refused_with_its_cause(content, message):
    with pytest.raises(rp.ConfigError, match=message):
        read(content)


leaves = (
    st.none() | st.booleans() | st.integers() | st.floats(-1e15, 1e15) | st.text() | st.sampled_from(["1e6", "None"])
)


@pytest.mark.slow
@given(st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text("ab1e"), inner), max_leaves=8))
def test_what_is_written_is_read_back(data):
    assert parse_yaml(dump_yaml(data), "") == data


def test_text_that_begins_with_a_dash_is_told_how_to_be_written():
    with pytest.raises(rp.ConfigError, match=r"write --data\.env_kwargs\.flags=-VALUE"):
        read_command_line(["--data.env_kwargs.flags", "-O2"])
    assert read_command_line(["--data.env_kwargs.flags=-O2"]).flags == {"data": {"env_kwargs": {"flags": "-O2"}}}
