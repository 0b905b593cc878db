"""The guide's own commands and code, with fewer steps, and the example that they use."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

import rlpolicy as rp
from examples.warehouse import Warehouse, allowed_orders, rule_of_thumb
from tests.docs.reader import Reader, command, steps_of
from tests.toys import scalars

SHORTER = {"300000": "3072", "200000": "2048", "100000": "2048", "25000": "1024", "100": "3", "30": "2"}


def shortened(text):
    return re.sub(r"((?:steps|episodes)(?:: |=| ))(\d+)", lambda found: found[1] + SHORTER[found[2]], text)


@pytest.mark.slow
def test_the_guide():
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("pyarrow")
    reader = Reader(shortened).follow(steps_of("docs/guide/own-environment.md"))
    names, printed = reader.names, reader.printed

    assert "Numbers in info: kpi.fill_rate, kpi.spoiled." in printed[0]
    assert "Policy minus baseline on the same seeds" in printed[5]
    first, resumed, warm, steered = (scalars(f"runs/version_{number}") for number in range(4))
    assert first["curriculum/volatility"] == [(0, pytest.approx(0.1)), (1024, pytest.approx(0.3))]
    assert resumed["curriculum/volatility"] == [(2048, pytest.approx(0.3))]
    assert {"episode/kpi.fill_rate", "eval/kpi.fill_rate", "eval/kpi.spoiled"} <= set(first)
    assert (warm["episode/length_mean"][-1], warm["eval/length_mean"][-1]) == ((2048, 182), (2048, 364))
    assert steered["curriculum/volatility"][0][1] < steered["curriculum/volatility"][1][1]
    with open("episodes.csv", newline="") as table:
        assert [row["name"] for row in csv.DictReader(table)] == ["quiet", "busy", "empty shelves", "short of cash"]
    assert "stock=0 " in Path("decisions.txt").read_text()
    assert json.loads(command("inspect logs --json"))["steps"] == 3 * 91

    assert names["actions"].tolist() == [names["pallets"]]
    with pytest.raises(rp.ConfigError, match="trained with action masks"):
        names["policy"].compute_single_action(names["obs"])
    metadata = json.loads(
        onnxruntime.InferenceSession("warehouse.onnx").get_modelmeta().custom_metadata_map["rlpolicy"]
    )
    assert metadata["inputs"] == [*sorted(names["obs"]), "action_mask"]
    assert metadata["spaces"]["observation"]["spaces"]["cash"]["high"] == 100_000


def test_a_day_of_the_example_on_paper():
    env = Warehouse(volatility=0)
    obs, _ = env.reset(seed=1, options={"demand": 100, "stock": 50, "cash": 5000})
    assert obs["forecast"][0] == 80
    # $4,600 after the fee buys two pallets at $20, which is all that the rule can order.
    assert (np.flatnonzero(allowed_orders(obs)).tolist(), rule_of_thumb(obs)) == ([0, 1, 2], 2)
    obs, profit, _, _, info = env.step(2)
    assert profit == 50 * (30 - 20) - 400 - 30 * 5
    assert (obs["cash"][0], obs["incoming"].tolist()) == (5000 + 50 * 30 - 4400, [0, 0, 200])
    assert info == {"kpi": {"fill_rate": 50 / 80, "spoiled": 0}}
