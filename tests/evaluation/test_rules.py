"""Estimates of random play and of a function."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import rlpolicy as rp
from rlpolicy.cli.main import main
from tests.logs import write

SCHEMA = {
    "obs": ["price", "region"],
    "actions": "offer",
    "dones": True,
    "categories": {"region": ["north", "south", "east"], "offer": ["wait", "push"]},
}
SAMPLING = ["importance_sampling", "weighted_importance_sampling"]


def shop():
    """Each region gets push three times in four. That pays 4 in the north and -1 elsewhere; wait pays nothing."""
    rows = itertools.product(SCHEMA["categories"]["region"], ["push", "push", "push", "wait"])
    return write(
        [
            {"price": 0.5 + number, "region": region, "offer": offer, "propensity": 0.75 if offer == "push" else 0.25}
            | {"reward": (offer == "push") * (4 if region == "north" else -1)}
            for number, (region, offer) in enumerate(rows)
        ]
    )


def northern(obs):
    return "push" if obs[1] == "north" else "wait"


@pytest.mark.parametrize(
    ("player", "value"), [(northern, 4 / 3), (lambda obs: 1, 2 / 3), (lambda obs: "wait", 0), ("random", 1 / 3)]
)
def test_a_rule_gets_its_true_value(player, value):
    found = rp.estimate(player, shop(), SAMPLING, schema=SCHEMA, greedy=True)
    assert [found[method].v_target for method in SAMPLING] == pytest.approx([value] * 2)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("kinds", [[3, 1, 2], [True, False], [1.0, 0.5, 2.0], ["01", "1", "1.0"], np.arange(3)[::-1]])
def test_a_rule_sees_and_gives_labels_as_they_were_logged(kinds, suffix):
    """Only the first kind pays, and only for the discount of 1, which is the first of the two."""
    kinds, path = list(kinds), Path(f"log.{suffix}")
    pairs = itertools.product(kinds, [1, 0])
    rows = [{"obs": x, "action": a, "reward": int(x == kinds[0] and a == 1), "propensity": 0.5} for x, a in pairs]
    if suffix == "csv":
        path.write_text("\n".join(",".join(map(str, row)) for row in [rows[0], *(row.values() for row in rows)]))
    else:
        write(rows, path)
    schema = {"dones": True, "categories": {"obs": kinds, "action": [1, 0]}}
    found = rp.estimate(lambda obs: int(obs == kinds[0]), path, SAMPLING, schema=schema)
    assert found[SAMPLING[0]].v_target == pytest.approx(1 / len(kinds))


def test_the_command_takes_a_baseline(capsys):
    words = ["--baseline", f"{__name__}:northern", "--methods", SAMPLING[0], "--json", "--schema", json.dumps(SCHEMA)]
    assert main(["estimate", "--path", str(shop()), *words]) == 0
    assert json.loads(capsys.readouterr().out)[SAMPLING[0]]["v_target"] == pytest.approx(4 / 3)


@pytest.mark.parametrize("action", ["shove", 2, None])
def test_an_action_that_the_data_lacks_is_refused(action):
    with pytest.raises(rp.ConfigError, match=rf"gave {action!r}, .* only of the actions \['wait', 'push'\]"):
        rp.estimate(lambda obs: action, shop(), SAMPLING, schema=SCHEMA)


def test_masks_limit_random_play_and_reach_a_function():
    row = {"obs": 0.5, "action_mask": [1, 0, 1], "action_prob": 0.5, "terminated": True}
    path = write([row | {"episode": n, "action": action, "reward": action} for n, action in enumerate([0, 2])])
    assert rp.estimate("random", path, SAMPLING)[SAMPLING[0]].v_target == pytest.approx(1)
    last = rp.estimate(lambda obs, action_mask: np.flatnonzero(action_mask)[-1], path, SAMPLING)
    assert last[SAMPLING[0]].v_target == pytest.approx(2)


def test_random_continuous_actions_are_uniform():
    """The log's density is 1/4 on -2 to 2, which is that of random play."""
    rows = [{"obs": 0.5, "action": action, "reward": action**2} for action in (-2, -0.5, 0.5, 2)]
    path = write([row | {"episode": n, "action_prob": 0.25, "terminated": True} for n, row in enumerate(rows)])
    found = rp.estimate("random", path, SAMPLING, action_units="environment")
    assert found[SAMPLING[0]].v_target == pytest.approx(8.5 / 4)
    assert any("inferred from the data" in note for note in found.notes)
    with pytest.raises(rp.ConfigError, match=r"gave \[3\]"):
        rp.estimate(lambda obs: [3], path, action_units="environment")


@pytest.mark.slow
def test_the_fitted_methods_value_a_function():
    row = {"obs": 0.5, "action_prob": 0.5, "terminated": True}
    path = write([row | {"episode": n, "action": n % 2, "reward": 3 * (n % 2)} for n in range(40)])
    found = rp.estimate(lambda obs: 1, path, fit_updates=150)
    assert [one.v_target for one in found.values()] == pytest.approx([3] * 4, abs=0.1)


def test_an_unknown_option_names_the_function_that_was_called():
    with pytest.raises(rp.ConfigError, match=r"^estimate has no option 'done'\. Did you mean 'dones'"):
        rp.estimate("random", "logs", done="truncated")
    with pytest.raises(rp.ConfigError, match=r"^read_episodes has no option 'done'"):
        rp.read_episodes("logs", done="truncated")
