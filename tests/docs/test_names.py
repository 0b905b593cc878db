"""The names and defaults that the manual gives are the code's."""

import ast
import inspect
import re
from functools import reduce

import pytest

import rlpolicy as rp
from tests.docs.pages import prose, read, tables
from tests.docs.reader import command


def commands():
    listed = command("--help").partition("commands:\n")[2].partition("\n\n")[0]
    return [line.split()[0] for line in listed.splitlines()]


def defaults_of(target):
    """By argument. A class also has those that it hands on to its bases."""
    chain = [base.__init__ for base in reversed(target.__mro__)] if inspect.isclass(target) else [target]
    return {name: p.default for function in chain for name, p in inspect.signature(function).parameters.items()}


def is_true(span):
    """Whether a command, a logged tag, or `rp.Name.attribute(argument, argument=default)` is as written."""
    if span.startswith("rlpolicy "):
        return span.removeprefix("rlpolicy ") in commands()
    if "/" in span:
        return f"`{span}`" in read("docs/reference/metrics.md")  # which another test holds to what is logged
    path, _, listed = span.removesuffix(")").partition("(")
    root, *parts = path.split(".")
    target = reduce(lambda owner, name: getattr(owner, name, None), parts, rp)
    if root != "rp" or target is None:
        return False
    call, defaults = ast.parse(f"f({listed})", mode="eval").body, defaults_of(target)
    return all(name.id in defaults for name in call.args) and all(
        defaults.get(given.arg, ...) == ast.literal_eval(given.value) for given in call.keywords
    )


def cells(page, column):
    found = [table for table in tables(page) if table[0][-1] == column]
    return [span for table in found for row in table[1:] for span in re.findall("`([^`]+)`", row[-1])]


@pytest.mark.parametrize("page", [f"docs/migrating/from-{name}.md" for name in ("rllib", "sb3", "rsl-rl")])
def test_the_tables_of_names(page):
    spans = cells(page, "rlpolicy")
    assert len(spans) > 25
    assert [span for span in spans if not is_true(span)] == []

    classes = rp.PPO, rp.DQN, rp.RolloutDataModule, rp.ReplayDataModule, rp.evaluate
    advised = set(re.findall(r"(\w+)=", " ".join(cells(page, "to match it"))))
    assert advised
    assert advised <= {name for target in classes for name in defaults_of(target)}


@pytest.mark.parametrize("span", ["rp.A2C", "rp.PPO(n_steps)", "rp.PPO(lr=1)", "rp.PPO.predict", "train/fps", "lr"])
def test_a_wrong_name_or_default_is_noticed(span):
    assert not is_true(span)


def test_the_api_page_lists_every_public_name_and_only_real_members():
    items = re.findall(r"^- `rp\..*\n(?:  .*\n)*", prose("docs/reference/api.md"), re.MULTILINE)
    listed = [re.findall(r"`(?:rp\.)?(\w+)`", item) for item in items]
    assert sorted(name for name, *_ in listed) == sorted(rp.__all__)
    for name, *members in listed:
        assert [member for member in members if not hasattr(getattr(rp, name), member)] == [], name


def test_the_command_line_page_lists_every_command():
    listed = [re.search(r"`rlpolicy (\w+)`", row[0])[1] for row in tables("docs/reference/cli.md")[0][1:]]
    assert sorted(listed) == sorted(commands())
