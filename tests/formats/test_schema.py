"""Which column is which."""

import pytest

from rlpolicy.errors import ConfigError, DataError
from tests.formats.logs import read


def test_numbered_columns_are_in_numeric_order():
    names = sorted(f"obs_{index}" for index in range(12))
    found = read(
        f"{','.join(names)},action,reward,action_mask_0,action_mask_1\n{','.join(n[4:] for n in names)},0,0,1,0"
    )
    assert found[0].obs.tolist() == [list(range(12))]
    assert found[0].invalid_action_mask.tolist() == [[True, False]]


SHOP = "shop,day,Price,stock,next_price,next_stock,choice,profit,note\na,1,2.5,9,3,8,buy,1,x\na,2,3,8,4,7,hold,2,y\n"
SCHEMA = {"obs": ["price", "stock"], "action": "choice", "rewards": "profit", "eps_id": "shop", "t": "day"}


def test_a_schema_makes_vectors_dicts_and_categories():
    with pytest.raises(DataError, match=r'line 2, column .choice.*\{"categories": \{"choice": \["buy", "hold"\]\}\}'):
        read(SHOP, SCHEMA)
    schema = SCHEMA | {"categories": {"choice": ["sell", "hold", "buy"]}}
    (episode,) = read(SHOP, schema)
    assert (episode.obs.tolist(), episode.final_obs.tolist()) == ([[2.5, 9], [3, 8]], [4, 7])
    assert (episode.actions.tolist(), set(episode.columns)) == ([2, 1], {"obs", "actions", "rewards"})
    episode, *_ = read(SHOP, schema | {"obs": {"p": "price", "s": ["stock"]}, "eps_id": ["shop", "note"]})
    assert (episode.obs["p"].tolist(), episode.obs["s"].tolist(), episode.eps_id) == ([2.5], [[9]], "a/x")
    with pytest.raises(DataError, match="line 3, column 'choice': 'hold' is not among its categories"):
        read(SHOP, SCHEMA | {"categories": {"choice": ["buy"]}})


def test_a_wrong_schema_offers_the_fix():
    with pytest.raises(
        DataError, match=r"no column 'proft', which the schema gives for rewards. Did you mean 'profit'"
    ):
        read(SHOP, SCHEMA | {"rewards": "proft"})
    with pytest.raises(ConfigError, match="Our name comes first"):
        read(SHOP, {"profit": "rewards"})
