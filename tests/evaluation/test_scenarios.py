import csv
import io
import json
from pathlib import Path

import gymnasium as gym
import pytest

import rlpolicy as rp
from rlpolicy.cli.main import main
from rlpolicy.cli.scenarios import read_scenarios
from rlpolicy.policy.script import Decision
from tests.evaluation.shop import Shop, one
from tests.games import Nim, Squad, follow_cue, take_one
from tests.toys import Counter

PLAY = ["test", "--baseline", "tests.evaluation.shop:one", "--env", "tests.evaluation.shop:Shop", "--json"]
CLEAN = [{"name": "low", "seed": 1, "options": {"price": 1.5}}, {"name": "été", "seed": 2}]


@pytest.mark.parametrize("vector", [False, True])
def test_a_scenario_is_the_reset_with_its_seed_and_options(vector):
    def by_hand(seed, price):
        (env := Shop(luck=1)).reset(seed=seed, options={"price": price})
        return sum(env.step(1)[1] for _ in range(3))

    env = (lambda: gym.vector.SyncVectorEnv([lambda: Shop(luck=1)] * 2)) if vector else lambda: Shop(luck=1)
    scenarios = [7, {"seed": 7, "options": {"price": 10}}, {"seed": 3}]
    for _ in range(2):  # the shop empties the options that it is given
        assert rp.evaluate(one, env, scenarios=scenarios).returns == [by_hand(7, 1), by_hand(7, 10), by_hand(3, 1)]


def test_scenarios_reach_several_agents():
    class Sized(Squad):
        def reset(self, seed=None, options=None):
            self.length = options["length"]
            return super().reset(seed)

    assert rp.evaluate(follow_cue, Sized, scenarios=[{"options": {"length": n}} for n in (1, 4)]).lengths == [1, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scenarios": []}, "must be a list"),
        ({"scenarios": [1, {"sed": 2}]}, "'sed' of scenario 2.*Did you mean 'seed'"),
        ({"scenarios": [-1]}, "seed of scenario 1"),
        ({"scenarios": [{"options": 3}]}, "options of scenario 1"),
        ({"scenarios": [1, 2], "episodes": 5}, "played once"),
    ],
)
def test_bad_scenarios_are_named(options, message):
    with pytest.raises(rp.ConfigError, match=message):
        rp.evaluate(one, Shop, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(CLEAN, indent="\t").encode()),
        ("a.yaml", "scenarios:\n- {name: low, seed: 1, options: {price: 15e-1}}\n- {name: été, seed: 2}".encode()),
        ("a.csv", "name,seed,price\nlow,1,1.5\nété,2,\n".encode()),
        ("a.CSV", "\ufeffOur cases;;\r\n\r\nName; Seed ;options.price\r\nlow;1;1,5\r\n;;\r\nété;2;\r\n".encode()),
        ("a.tsv", "name\tseed\tprice\nlow\t1\t1.5\nété\t2\t\n".encode("utf-16")),
    ],
)
def test_files_as_people_save_them(name, content):
    Path(name).write_bytes(content)
    assert read_scenarios(name) == CLEAN


def test_codes_and_names_stay_text():
    Path("a.csv").write_text("name,sku\n#1,007\n# a remark\n2,120\n")
    assert read_scenarios("a.csv") == [
        {"name": "#1", "options": {"sku": "007"}},
        {"name": "2", "options": {"sku": "120"}},
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('seed,price\n1,"1,234"', "Line 2, column 'price': '1,234' is not a plain number"),
        ("seed;price\n1;1.234\n2;1,5", "'1.234' is not a plain number"),
        ("seed,price\n1,$5", "not a plain number"),
        ("seed,price\n1,1,5", "Line 2 has 3 cells"),
        ("seed,price,price\n1,1,5", "there twice"),
        ("seed,a,a.b\n1,1,5", "same option"),
        ("seed,price\n1,n/a\n2,5", "Line 2, column 'price': 'n/a' is text among numbers"),
        ("name,price\na,1\nb,2\nTotal,3", "Line 4 looks like a row of totals"),
        ("1\n2", "No header"),
        ("seed\n", "must be a list"),
        ("seed\n" + "1\n" * 200_000, "past the limit"),
    ],
    ids=range(11),
)
def test_a_doubtful_table_is_refused(content, message):
    Path("a.csv").write_text(content)
    with pytest.raises(rp.ConfigError, match=message):
        read_scenarios("a.csv")


def test_the_table_of_results_keeps_text_as_text_and_can_be_played_again(capsys):
    scenarios = [{"name": "=cmd()", "options": {"price": -2, "shop": {"code": "007", "days": [1, 2]}}}, {"seed": 4}]
    Path("a.json").write_text(json.dumps(scenarios))
    command = [*PLAY, "--data.env_kwargs.luck", "1", "--data.episode_metrics", "[kpi.total]"]
    assert main([*command, "--scenarios", "a.json", "--csv", "out/a.csv"]) == 0
    first = json.loads(capsys.readouterr().out)
    rows = list(csv.DictReader(Path("out/a.csv").read_text().splitlines()))
    assert [(row["name"], row["options.price"], row["metrics.kpi.total"]) for row in rows] == [
        ("'=cmd()", "-2", "3.0"),
        ("", "", "3.0"),
    ]
    assert [float(row["return"]) for row in rows] == first["returns"]
    assert read_scenarios("out/a.csv") == [scenarios[0] | {"seed": first["seeds"][0]}, {"seed": 4}]


def test_a_trace_lists_every_decision():
    text = io.StringIO()
    scenarios = [{"seed": 5, "name": "\x1b[2J", "options": {"price": 10}}]
    rp.evaluate(lambda obs: Decision(2, 0.25), Shop, scenarios=scenarios, max_episode_steps=2, trace=text)
    assert text.getvalue().splitlines() == [
        r"Episode 1 (\x1b[2J), seed 5, price=10",
        "    1  day=1 cash=0.1  ->  action 2 (p=0.25, 3 of 4 allowed)  reward 20, total 20",
        "    2  day=2 cash=20.1  ->  action 2 (p=0.25, 3 of 4 allowed)  reward 20, total 40",
        "Truncated, with a return of 40.",
        "",
    ]


def test_a_trace_of_a_game_is_in_the_order_of_play():
    text = io.StringIO()
    rp.evaluate(take_one, Nim, scenarios=[0], env_kwargs={"stones": 3}, trace=text)
    assert text.getvalue().splitlines()[1:5] == [
        "    1 first  observation=3  ->  action 0 (2 of 2 allowed)  reward 0, total 0",
        "    2 second  observation=2  ->  action 0 (2 of 2 allowed)  reward -1, total -1",
        "    3 first  observation=1  ->  action 0 (1 of 2 allowed)  reward 1, total 0",
        "Terminated, with a return of 0.",
    ]


def test_options_keep_their_types_through_a_table_of_results():
    options = [{"sku": "123", "size": 5, "note": "true"}, {"sku": "'a", "size": "007", "note": "plain"}]
    scenarios = [{"seed": seed, "options": own} for seed, own in enumerate(options)]
    rp.evaluate("random", Counter, scenarios=scenarios).write_csv("results.csv")
    assert [scenario["options"] for scenario in read_scenarios("results.csv")] == options


def test_numbers_with_both_marks_and_what_json_dump_writes():
    Path("a.csv").write_text("seed;price\n1;1.500,25\n2;1 500,25\n3;−0,5\n4;1,500.25", "utf-8")
    assert [one["options"]["price"] for one in read_scenarios("a.csv")] == [1500.25, 1500.25, -0.5, 1500.25]
    Path("a.json").write_text('// a remark\n[{"name": "Infinity \\ud83d\\ude00", "options": {"low": -Infinity}}]')
    assert read_scenarios("a.json") == [{"name": "Infinity 😀", "options": {"low": float("-inf")}}]
