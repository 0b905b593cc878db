"""From rows to episodes."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from rlpolicy.errors import DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.episodes import Episode, Episodes, grouped
from rlpolicy.formats.reading import Recording, assemble, read_episodes
from tests.formats.samples import episodes_in, summary


def write(name="log.parquet", **columns):
    """Rewards count the rows from 0 unless given."""
    size = len(next(iter(columns.values())))
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"obs": [0.5] * size, "actions": [0] * size, "rewards": list(range(size))} | columns), name)
    return name


def rewards(read):
    return [episode.rewards.tolist() for episode in read]


def ending(lengths):
    return [t + 1 == length for length in lengths for t in range(length)]


def noted(read, words):
    return any(words in note for note in read.origin.notes)


def test_ids_that_differ_only_past_53_bits_stay_apart():
    read = read_episodes(write(eps_id=pa.array([2**63 + 1, 2**63 + 2, 2**63 + 1], pa.uint64())))
    assert [(e.eps_id, e.rewards.tolist()) for e in read] == [(str(2**63 + 1), [0, 2]), (str(2**63 + 2), [1])]
    with pytest.raises(DataError, match="rounded as a float"):
        read_episodes(write(eps_id=[2.0**60]))


def test_shuffled_rows_are_ordered_by_t():
    read = read_episodes(write(eps_id=list("abaab"), t=[3, 2, 1, 2, 1], done=[1, 1, 0, 0, 0]))
    assert rewards(read) == [[2, 3, 0], [4, 1]]
    assert [episode.start for episode in read] == [0, 0]  # a log may count from 1


def test_times_order_the_steps_without_making_gaps():
    times = ["2024-01-03T10:00:00", "2024-01-01T10:00:00", "2024-01-01T10:00:00"]
    assert rewards(read_episodes(write(eps_id=[1] * 3, when=times), {"t": "when"})) == [[1, 2, 0]]
    assert rewards(read_episodes(write(eps_id=[1] * 3, t=[0, 5, 15]))) == [[0, 1, 2]]


@pytest.mark.parametrize("sign", [{"t": [0, 1, 3, 4]}, {"obs": [0, 1, 3, 4], "new_obs": [1, 2, 4, 5]}])
def test_an_episode_is_cut_where_a_row_was_lost(sign):
    read = read_episodes(write(eps_id=[7] * 4, terminated=ending([4]), **sign))
    assert [(e.eps_id, e.rewards.tolist(), e.terminated, e.start > 0) for e in read] == [
        ("7", [0, 1], False, False),
        ("7", [2, 3], True, True),
    ]
    assert read[0].final_obs == (2 if "obs" in sign else None)
    assert noted(read, "Cut episodes at 1 gap,")
    assert noted(read, "log.parquet, row 3")


@pytest.mark.parametrize("signs", [{"done": ending([2, 2])}, {"t": [0, 1, 0, 1]}])
def test_a_reused_id_starts_another_episode(signs):
    read = read_episodes(write(eps_id=[0] * 4, **signs))
    assert [(e.eps_id, e.rewards.tolist()) for e in read] == [("0", [0, 1]), ("0#2", [2, 3])]


def test_equal_steps_are_not_duplicates():
    """An agent walks into a wall four times, over two files; then the same one-step episode happens twice."""
    wall = {"obs": [3, 3], "new_obs": [3, 3], "rewards": [0, 0], "eps_id": ["a", "a"], "done": [0, 0]}
    write("logs/1.parquet", **wall)
    write("logs/2.parquet", **wall)
    write("logs/3.parquet", **wall | {"eps_id": ["b", "b"], "done": [1, 1]})
    assert [len(episode) for episode in read_episodes("logs")] == [4, 1, 1]


def test_a_folder_that_repeats_the_last_is_dropped_even_where_it_could_go_on():
    for run, size in enumerate((2, 3)):
        write(f"logs/run-{run}/0.parquet", obs=[3] * size, new_obs=[3] * size, rewards=[0] * size, eps_id=["a"] * size)
    read = read_episodes("logs")
    assert [len(episode) for episode in read] == [3]
    assert noted(read, "Dropped 2 repeated rows")


def lengths_of(path):
    """The lengths of the episodes, which must be the same in shards."""
    recording = Recording(path)
    parts = [assemble(shard.rows(), recording.origin.copy())[""] for shard in recording.shards(1)]
    lengths = [len(episode) for episode in recording.read()]
    assert sorted(len(episode) for part in parts for episode in part) == sorted(lengths)
    return lengths


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("signs", [["t"], ["done"], ["t", "done"]])
def test_a_deterministic_task_that_is_run_again_is_no_duplicate(length, signs):
    known = {"t": list(range(length)) * 2, "done": ending([length] * 2)}
    run = {"eps_id": [0] * length + [1] * length, "rewards": [1] * 2 * length} | {name: known[name] for name in signs}
    for number in (1, 2):
        write(f"logs/run-{number}/log.parquet", **run)
        write(f"recorded/run-000000-0000{number}/log.parquet", **run)
    assert lengths_of("logs") == lengths_of(write(**{name: 2 * rows for name, rows in run.items()})) == [length] * 4
    assert noted(read_episodes("logs"), f"Kept {2 * length} rows that another file repeats")
    assert lengths_of("recorded") == [length] * 2


def test_a_step_that_was_logged_twice_is_dropped():
    assert lengths_of(write(eps_id=[0, 0, 1, 1, 1], t=[0, 0, 0, 1, 0], rewards=[1] * 5)) == [1, 2]
    for name, t in (("1", [0, 1, 2]), ("2", [2, 3])):
        write(f"logs/{name}.parquet", eps_id=[0] * len(t), t=t, rewards=t)
    assert lengths_of("logs") == [4]


@pytest.mark.parametrize(
    ("first", "second", "lengths"),
    [([0, 0, 1], [0, 1, 1], [2, 1, 1, 2]), ([0, 0, 1], [1, 2], [2, 2, 1]), ([0, 1, 0, 1], [0, 1], [3, 3])],
)
def test_ids_that_start_again_in_each_file_do_not_join_episodes(first, second, lengths):
    write("logs/1.parquet", eps_id=first)
    write("logs/2.parquet", eps_id=second, obs=[2.0] * len(second))
    assert lengths_of("logs") == lengths
    assert noted(read_episodes("logs"), "only its id says") == (len(lengths) < 4)


def test_a_step_count_that_interleaved_episodes_share_makes_no_gaps():
    assert lengths_of(write(eps_id=[0, 0, 1, 0, 1, 1], step=list(range(6)))) == [3, 3]
    assert lengths_of(write(eps_id=[0, 0, 0, 1], step=[0, 1, 3, 4])) == [2, 1, 1]


def test_episodes_that_only_begin_alike_are_both_kept():
    write("logs/1.parquet", eps_id=[10**9] * 3, rewards=[1, 1, 2], done=ending([3]))
    write("logs/2.parquet", eps_id=[10**9] * 3, rewards=[1, 1, 3], done=ending([3]))
    write("logs/2 copy.parquet", eps_id=[10**9] * 3, rewards=[1, 1, 3], done=ending([3]))
    assert rewards(read_episodes("logs")) == [[1, 1, 2], [1, 1, 3]]


@pytest.mark.parametrize(
    ("lengths", "dones", "truncated"),
    [
        ([8, 3, 8, 8], "auto", [True, False, True, True]),
        ([8, 3, 7, 6], "auto", [False] * 4),
        ([1] * 4, "auto", [False] * 4),
        ([8, 3, 8, 8], "terminated", [False] * 4),
        ([8, 3, 7, 6], "truncated", [True] * 4),
    ],
)
def test_lone_dones_are_time_limits_where_they_pile_up(lengths, dones, truncated, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 200)
    obs = np.concatenate([np.arange(length) + 100.0 * number for number, length in enumerate(lengths)])
    recording = Recording(write(dones=ending(lengths), obs=obs, new_obs=obs + 1), dones=dones)
    in_shards = [e for shard in recording.shards(1) for e in assemble(shard.rows(), recording.origin.copy())[""]]
    for read in (recording.read(), in_shards):
        assert [(e.truncated, e.terminated) for e in read] == [(flag, not flag) for flag in truncated]
        assert [e.final_obs is None for e in read] == [flag and dones == "auto" for flag in truncated]


def test_a_skipped_row_still_counts_toward_the_time_limit():
    obs = np.where(np.isin(np.arange(18), [2, 3, 6]), np.nan, 1)
    read = read_episodes(write(dones=ending([6, 6, 6]), obs=obs), skip_bad_rows=True)
    assert [(e.start, len(e), e.truncated) for e in read] == [(0, 2, False), (4, 2, True), (1, 5, True), (0, 6, True)]


def test_dones_beside_timeouts_are_terminal_only_without_one():
    read = read_episodes(write(done=[1, 1], timeout=[0, 1]))
    assert [(e.terminated, e.truncated) for e in read] == [(True, False), (False, True)]


def test_a_reset_observation_is_not_taken_for_the_final_one():
    flags = {"truncated": ending([2, 2, 2]), "obs": [0.0, 1, 10, 11, 20, 21]}
    assert [e.final_obs for e in read_episodes(write(new_obs=[1.0, 10, 11, 20, 21, 30], **flags))] == [None] * 3
    path = write(new_obs=[1.0, 2, np.nan, None, 21, 22], **flags)
    assert [e.final_obs for e in read_episodes(path)] == [2, None, 22]
    assert [e.final_obs for e in read_episodes(path, ignore_final_observation=True)] == [None] * 3


def test_a_final_observation_that_is_a_first_one_by_chance_is_kept():
    read = read_episodes(write(truncated=ending([2] * 4), obs=[0, 1] * 4, new_obs=[1, 0, 1, 2, 1, 0, 1, 1]))
    assert [episode.final_obs for episode in read] == [0, 2, 0, 1]


def test_without_ids_an_episode_goes_on_in_the_next_file_only_with_evidence():
    for name, t in (("1", [0, 1]), ("2", [2, 3]), ("3", [0, 1])):
        write(f"counted/{name}.parquet", t=t)
        write(f"bare/{name}.parquet", rewards=t)
    assert [len(episode) for episode in read_episodes("counted")] == [4, 2]
    assert [len(episode) for episode in read_episodes("bare")] == [2, 2, 2]
    assert '{"dones": true}' in read_episodes("bare").origin.open_question
    assert [(len(e), e.terminated) for e in read_episodes("bare", {"dones": True})] == [(1, True)] * 6


def test_agents_are_grouped_by_module_unless_they_differ_in_shape():
    agents = {"a": ("p", 1), "b": ("p", 2), "c": ("q", 1), "d": ("q", 1)}
    rows = [(0, "a"), (0, "c"), (0, "d"), (0, "c"), (1, "b"), (1, "d"), (1, "b")]
    path = write(
        eps_id=[episode for episode, _ in rows],
        agent_id=[agent for _, agent in rows],
        module_id=[agents[agent][0] for _, agent in rows],
        obs=[[0.5] * agents[agent][1] for _, agent in rows],
    )
    read = read_episodes(path)
    assert {name: rewards(group) for name, group in read.groups.items()} == {
        "a": [[0]],
        "b": [[4, 6]],
        "q": [[1, 3], [2], [5]],
    }
    assert [episode.agent_id for episode in read] == list("acdbd")
    assert grouped(list(read)).keys() == read.groups.keys()
    assert [set(assemble(s.rows(), read.origin)) for s in Recording(path).shards(1)] == [{"a", "q"}, {"b", "q"}]


def test_files_of_another_shape_are_named_or_skipped(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 500)  # so that the files are not small, and are converted apart
    write("logs/1.parquet", obs=[[1.0, 2]] * 3, eps_id=[1] * 3)
    write("logs/2.parquet", obs=[[1.0, 2, 3]], eps_id=[2])
    with pytest.raises(DataError, match=r"2.parquet, row 1: it has obs \[3\].*1.parquet, row 1 has obs \[2\]"):
        read_episodes("logs")
    read = read_episodes("logs", skip_bad_rows=True)
    assert read.steps == 3
    assert noted(read, "Skipped 1 bad row,")


def test_probabilities_that_only_some_files_have_are_never_made_up():
    write("logs/1.parquet", eps_id=[1], propensity=[0.25])
    write("logs/2.parquet", eps_id=[2])
    assert read_episodes("logs/1.parquet")[0].action_logp.tolist() == [np.log(0.25)]
    recording = Recording("logs")
    assert "action_logp" not in assemble(recording.shards(1)[0].rows(), recording.origin)[""].columns
    assert noted(recording.read(), "'action_logp', which only some")


def test_rows_can_be_changed_before_assembly():
    pq.write_table(pa.table({"obs": [1, 2], "action": [0, 5], "sales": [5, 7], "cost": [1, 2]}), "log.parquet")
    recording = Recording("log.parquet")
    rows = recording.rows()
    assert not assemble(rows, recording.origin.copy())[""].has_rewards
    rows.columns["sales"] -= rows.columns["cost"]
    rows.columns["rewards"] = rows.columns["sales"]
    assert assemble(rows, recording.origin)[""].returns.tolist() == [9]
    recording.origin.action_space = spaces.Discrete(3)
    with pytest.raises(DataError, match=r"row 2, column 'actions': 5 is outside Discrete\(3\)"):
        assemble(rows, recording.origin)


def test_lists_of_episodes_become_columns():
    episodes = episodes_in()
    joined = Episodes.concatenate([Episodes.from_list(episodes[:1]), Episodes.from_list(episodes[1:])])
    assert summary(joined, "eps_id") == summary(episodes, "eps_id")
    assert joined.returns.tolist() == [episode.rewards.sum() for episode in episodes]
    with pytest.raises(DataError, match=r"2 rewards, but obs has the shape \(3,\)"):
        Episodes.from_list([Episode({"obs": [1, 2, 3], "actions": [0, 1], "rewards": [0, 1]})])
