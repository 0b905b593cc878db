"""Episodes as people and libraries store them whole: in groups, items, rows and files."""

import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from rlpolicy.errors import DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.reading import read_episodes
from tests.formats.layouts import LAST, SIZES, T, ends, frame, read, saved, steps


def episodes(sizes=SIZES, extra=1):
    """Observation `t` of episode `e` is `[e, t]`, and its reward is `10 e + t`."""
    for e, size in enumerate(sizes, 1):
        obs = np.stack([np.full(size + extra, e), np.arange(size + extra)], 1) + 0.5
        yield {"obs": obs, "actions": np.arange(size) % 2, "rewards": 10.0 * e + np.arange(size)}


def plain(episode):
    return {name: np.asarray(column).tolist() for name, column in episode.items()}


def as_rows(episode):
    """One dict for each observation. The last has no action if there are T + 1."""
    return [{name: c[t] for name, c in plain(episode).items() if t < len(c)} for t in range(len(episode["obs"]))]


def hdf5(pattern):
    def write(items):
        with h5py.File("log", "w") as file:
            file["mask/train"] = ["demo_8"]
            for number, item in enumerate(items, 8):  # 10 comes after 9
                file.update({pattern.format(number=number, name=name): column for name, column in item.items()})

    return write


def npz_each(items):
    Path("log").mkdir()
    for number, item in enumerate(items):
        np.savez(f"log/{number}.npz", **item, seed=3)


def json_each(items):
    Path("log").mkdir()
    for number, item in enumerate(items):
        Path(f"log/{number}.json").write_text(json.dumps(plain(item)))


def as_json(nest, **options):
    return lambda items: Path("log").write_text(json.dumps(nest(items), **options))


WRITERS = {
    "robomimic": hdf5("data/demo_{number}/{name}"),
    "maniskill": hdf5("traj_{number}/{name}"),
    "named_like_minari": hdf5("episode_{number}/{name}"),
    "d3rlpy": hdf5("{name}_{number}"),
    "npz_each": npz_each,
    "json_each": json_each,
    "json_list": as_json(lambda items: list(map(plain, items)), indent=1),
    "json_wrapped": as_json(lambda items: {"env": "Toy", "episodes": list(map(plain, items))}),
    "json_by_name": as_json(lambda items: {f"run {n}": plain(item) for n, item in enumerate(items)}),
    "json_lists_of_steps": as_json(lambda items: list(map(as_rows, items))),
    "json_steps_key": as_json(lambda items: [{"reward": 99, "steps": as_rows(item)} for item in items]),
    "json_lines": lambda items: Path("log").write_text("".join(json.dumps(plain(item)) + "\n" for item in items)),
    "parquet": lambda items: pd.DataFrame(map(plain, items)).to_parquet("log"),
    "feather": lambda items: pd.DataFrame(map(plain, items)).to_feather("log"),
}


def check(found, extra=1, has_rewards=True):
    for episode, wanted in zip(found, episodes(), strict=True):
        assert episode.obs.tolist() == wanted["obs"][:-1].tolist()
        assert episode.actions.tolist() == wanted["actions"].tolist()
        np.testing.assert_array_equal(episode.rewards, wanted["rewards"] if has_rewards else np.nan)
        np.testing.assert_array_equal(episode.final_obs, wanted["obs"][-1] if extra else None)


@pytest.mark.parametrize("layout", WRITERS)
@pytest.mark.parametrize(("extra", "has_rewards"), [(1, True), (0, False)])
def test_every_layout_gives_the_same_episodes(layout, extra, has_rewards, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2000)
    names = ["obs", "actions", "rewards"][: 2 + has_rewards]
    WRITERS[layout]([{name: item[name] for name in names} for item in episodes(extra=extra)])
    check(read("log"), extra, has_rewards)


@pytest.mark.parametrize("layout", ["d3rlpy", "npz_each", "json_lines"])
def test_an_episodes_one_flag_belongs_to_its_last_step(layout):
    WRITERS[layout]([item | {"terminated": n % 2 == 0} for n, item in enumerate(episodes(extra=0))])
    assert [(len(e), e.terminated, e.start) for e in read("log")] == [(n, i % 2 == 0, 0) for i, n in enumerate(SIZES)]


def test_a_schema_names_the_arrays_inside_each_group():
    parts = [{"seen/a": e["obs"], "seen/b": e["obs"][:, 1], "u": e["actions"], "r": e["rewards"]} for e in episodes()]
    WRITERS["robomimic"](parts)
    found = read("log", {"obs": "seen", "actions": "u", "rewards": "r"})
    assert [(e.eps_id, e.final_obs["b"]) for e in found][:2] == [("data/demo_8", 4.5), ("data/demo_9", 2.5)]
    with pytest.raises(DataError, match=r"no column for obs or actions.*'data/demo_10/r'"):
        read("log")


def test_an_array_of_another_length_is_named():
    items = list(episodes())
    items[1]["rewards"] = np.ones(3)
    WRITERS["maniskill"](items)
    with pytest.raises(DataError, match="episode 1, column 'rewards': it has 3 entries"):
        read("log")


def test_imitations_episodes_each_have_one_more_observation():
    obs, acts, rews = (np.concatenate([item[name] for item in episodes()]) for name in ("obs", "actions", "rewards"))
    others = {"indices": np.cumsum(SIZES)[:-1], "terminal": [True] * 3 + [False], "infos": np.array([{}] * 15)}
    found = read(saved(obs=obs, acts=acts, rews=rews, **others), dones="truncated")
    check(found)
    assert ends(found) == "4L 2L 6L 3?"


def test_a_log_with_one_more_observation_does_not_take_a_reset_for_a_final_observation():
    arrays = steps() | {"obs": steps(16)["obs"], "truncated": LAST}
    assert [e.final_obs is not None for e in read(saved(**arrays))] == [False] * 4


def test_a_flag_that_lasts_to_the_end_of_a_demonstration_ends_it_once():
    WRITERS["robomimic"]([item | {"terminated": np.arange(len(item["actions"])) >= 1} for item in episodes()])
    assert ends(read("log")) == "4T 2T 6T 3T"
    frame(**steps(3), episode=[1, 1, 1], t=[0, 1, 2], terminated=[1, 1, 1]).to_csv("bandit.csv")
    assert ends(read("bandit.csv")) == "1T 1T 1T"


def test_steps_of_several_environments_or_with_vectors_are_not_episodes():
    generator = np.random.default_rng(0)
    obs, actions = generator.normal(size=(9, 4, 3)), generator.integers(2, size=(9, 4))
    frame(obs=obs, actions=actions, rewards=actions, done=generator.random((9, 4)) < 0.3).to_parquet("envs")
    with pytest.raises(DataError, match="one step a row"):
        read("envs")
    frame(obs=obs[:, 0], actions=obs[:, 1, :2], done=np.arange(9) % 3 == 2).to_parquet("vectors")
    assert ends(read("vectors")) == "3T 3T 3T"
    pd.DataFrame({"obs": [[1, 2, 3]] * 3, "actions": [[0, 1], [0, 1, 1], [0, 1]]}).to_parquet("ragged")
    with pytest.raises(DataError, match=r"row 2, column 'actions': it has the shape \[3\]"):
        read("ragged")


def test_an_item_without_actions_is_a_bad_row():
    WRITERS["json_lines"]([item if n != 1 else {"obs": item["obs"]} for n, item in enumerate(episodes())])
    with pytest.raises(DataError, match="line 2: it has no actions"):
        read("log")
    assert ends(read_episodes("log", skip_bad_rows=True)) == "4? 6? 3?"


@pytest.mark.parametrize("marks", ["ids", "interleaved", "flag on the step", "flag on the closing row"])
@pytest.mark.parametrize("block_bytes", [60, 10**6])
def test_a_row_without_an_action_holds_the_final_observation(marks, block_bytes, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    table = pd.DataFrame([row | {"n": n, "i": i} for n, e in enumerate(episodes()) for i, row in enumerate(as_rows(e))])
    if marks.startswith("flag"):
        table["truncated"] = table.actions.isna().shift(-1 if "step" in marks else 0, fill_value=False)
    else:
        table = table.assign(episode=table.n).sort_values("i" if marks == "interleaved" else "n", kind="stable")
    table.to_csv("log.csv")
    check(found := read("log.csv"))
    assert ends(found) == ("4L 2L 6L 3L" if marks.startswith("flag") else "4? 2? 6? 3?")


def test_a_row_without_an_action_inside_an_episode_is_bad():
    Path("log.csv").write_text("episode,obs,action,reward\n1,1,0,1\n1,2,,\n1,3,1,1\n1,4,,\n")
    with pytest.raises(DataError, match="line 3: its action is empty"):
        read("log.csv")
    found = read("log.csv", skip_bad_rows=True)
    assert [(e.obs.tolist(), e.start, e.final_obs) for e in found] == [([1], 0, None), ([3], 2, 4)]


def save_npy_files(table):
    Path("log").mkdir()
    for name in table:
        np.save(f"log/run_1_{name}.npy", table[name])
    np.save("log/run_1_ptr.npy", 15)


DEFAULTS = {
    "npy_files": save_npy_files,
    "records": lambda table: np.save("log.npy", table.to_records()),
    "savetxt": lambda table: np.savetxt("log", table.astype(float), header=" ".join(table)),
    "to_string": lambda table: table.to_string("log", index=False),
    "dict_of_lists": lambda table: Path("log").write_text(json.dumps(table.to_dict("list"))),
} | {
    orient: lambda table, orient=orient: table.to_json("log", orient=orient)
    for orient in ("columns", "index", "split", "table")
}


@pytest.mark.parametrize("writer", DEFAULTS)
def test_what_numpy_and_pandas_write(writer):
    columns = {"obs_0": T + 0.5, "obs_1": -T, "action": T % 2, "reward": np.arange(15), "terminated": LAST}
    DEFAULTS[writer](frame(episode=np.cumsum(T == 0), **columns))
    found = read(next(Path().glob("log*")))
    assert (ends(found), found[3].eps_id) == ("4T 2T 6T 3T", "4")
    assert (found[1].obs.tolist(), found[1].rewards.tolist()) == ([[0.5, 0], [1.5, -1]], [4, 5])


def test_a_lerobot_folder_needs_no_schema():
    for folder in ("data/chunk-000", "meta"):
        Path(folder).mkdir(parents=True)
    Path("meta/stats.json").write_text('{"observation.state": {"mean": [0]}, "action": {"mean": [0]}}')
    table = frame(**steps(), episode_index=np.cumsum(T == 0), frame_index=T, done=LAST)
    names = {"obs": "observation.state", "rewards": "next.reward", "done": "next.done"}
    table.rename(columns=names).to_parquet("data/chunk-000/file-000.parquet")
    Path("data/_metadata").write_bytes(b"PAR1")
    found = read_episodes(".")
    assert (ends(found), found[1].obs["state"].shape, found[1].rewards.tolist()) == ("4T 2T 6T 3T", (2, 3), [5, 6])
    Path("data/more.parquet").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(DataError, match="git lfs pull"):
        read_episodes(".")


@pytest.mark.parametrize("extra", [0, 1])
def test_arrays_of_episode_and_time_with_a_flag_in_each_last_step(extra):
    rows = list(episodes([3, 3, 3], extra))
    arrays = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    at_end = np.tile(np.arange(3) == 2, (3, 1))
    found = read(saved(**arrays, terminals=at_end & [[True], [False], [True]], timeouts=at_end & [[0], [1], [0]]))
    assert ends(found) == "3T 3L 3T"
    assert (found[1].obs[:, 1].tolist(), found[1].rewards.tolist()) == ([0.5, 1.5, 2.5], [20, 21, 22])
    assert found[1].final_obs.tolist() == [2.5, 3.5] if extra else found[1].final_obs is None
    with pytest.raises(DataError, match=r"Arrays of \[episode, time\] need an end flag"):
        read(saved(**arrays))


def test_numbered_demonstrations_of_one_length_are_not_joined_into_a_vector():
    rows = enumerate(episodes([3, 3], 0))
    found = read(saved(**{f"{name}_{number}": row[name] for number, row in rows for name in ("obs", "actions")}))
    assert [episode.obs.shape for episode in found] == [(3, 2), (3, 2)]


def test_an_arrow_stream_as_hugging_face_saves_trajectories():
    rows = [
        {"obs": e["obs"].tolist(), "acts": e["actions"], "rews": e["rewards"], "terminal": True} for e in episodes()
    ]
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream("log.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    found = read("log.arrow")
    assert (ends(found), found[3].rewards.tolist()) == ("4T 2T 6T 3T", [40, 41, 42])
    assert found[3].final_obs.tolist() == [4.5, 3.5]


def test_a_table_from_to_hdf_is_named():
    with h5py.File("log.h5", "w") as file:
        file.create_group("df").attrs["pandas_type"] = b"frame"
    with pytest.raises(DataError, match=r"to_hdf.*to_parquet"):
        read_episodes("log.h5")


def test_a_files_second_episode_has_its_beginning():
    Path("logs").mkdir()
    for number in range(3):
        np.savez(f"logs/{number}.npz", obs=np.arange(6.0) + 10 * number, actions=[1] * 5, terminals=[0, 1, 0, 0, 1])
    assert [(episode.start, len(episode)) for episode in read("logs")] == [(0, 2), (0, 3)] * 3
