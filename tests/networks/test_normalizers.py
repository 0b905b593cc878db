import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from rlpolicy.networks.encoders import encoder_for
from rlpolicy.networks.normalizers import Moments, ObservationNormalizer, RewardScale
from rlpolicy.spaces.choose import codec_for


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_running_moments_equal_those_of_all_valid_rows(sizes):
    normalizer, kept = ObservationNormalizer(2), [torch.full((1, 2), 1e5)]
    normalizer.observe(kept[0], torch.tensor([True]))
    for size in sizes:
        rows, valid = torch.randn(size, 3, 2) + 1e5, torch.rand(size, 3) < 0.5
        normalizer.observe(rows, valid)
        kept.append(rows[valid])
    everything = torch.cat(kept).double().numpy()
    np.testing.assert_allclose(normalizer.moments.mean, everything.mean(0), rtol=1e-12)
    np.testing.assert_allclose(normalizer.moments.variance, everything.var(0), rtol=1e-7)


def test_new_statistics_wait_for_refresh_and_outliers_are_clipped():
    normalizer = ObservationNormalizer(1)
    normalizer.observe(torch.tensor([[2.0], [6.0]]), torch.tensor([True, True]))
    assert normalizer(torch.tensor([[8.0]])) == 8
    normalizer.refresh()
    assert normalizer(torch.tensor([[8.0], [1e6]])).flatten().tolist() == [2, 10]


def fitted(*batches):
    normalizer = ObservationNormalizer(batches[0].shape[1])
    for rows in batches:
        normalizer.observe(rows, torch.ones(len(rows), dtype=torch.bool))
    normalizer.refresh()
    return normalizer


@pytest.mark.parametrize("size", [1e-35, 1e-11, 1e-8, 1, 1e11, 1e35])
def test_a_features_units_change_nothing(size):
    rows = torch.tensor([[2.0], [6.0]]) * size
    assert fitted(rows)(rows).flatten().tolist() == pytest.approx([-1, 1])


@given(st.floats(-(2.0**100), 2.0**100, width=32), st.lists(st.integers(1, 999), min_size=1, max_size=4))
def test_a_constant_gives_zero_until_it_has_been_seen_to_move(value, sizes):
    batches, other = [torch.full((size, 1), value) for size in sizes], abs(value) * 2 + 1
    assert fitted(*batches)(torch.tensor([[value], [other]])).flatten().tolist() == [0, 0]
    moved = fitted(*batches, torch.full((sum(sizes), 1), other))
    assert moved(torch.tensor([[value], [other]])).flatten().tolist() == pytest.approx([-1, 1], abs=1e-5)


def test_a_flickering_last_bit_is_a_constant_unless_it_counts():
    rows = torch.tensor([[0.1, 1e7]])
    rows = torch.cat([rows, rows.nextafter(2 * rows)])
    assert fitted(rows).inverse_std.tolist() == [0, 2]


@pytest.mark.parametrize("size", [1e-25, 1e-11, 1e25])
def test_the_reward_scale_follows_the_rewards_units(size):
    scale, ends = RewardScale(), torch.ones(2, 1, dtype=torch.bool)
    scale.observe(torch.full((2, 1), size), ends, ends, 0.5)
    assert scale.scale / size == pytest.approx(1)


def test_the_reward_scale_is_the_root_mean_square_of_discounted_sums():
    scale, valid = RewardScale(), torch.ones(2, 1, dtype=torch.bool)
    scale.observe(torch.zeros(2, 1), valid, valid, 0.5)
    assert scale.scale == 1
    scale.observe(torch.full((2, 1), 2.0), ~valid, valid, 0.5)
    assert scale.scale == pytest.approx(((0 + 0 + 2**2 + 3**2) / 4) ** 0.5)


def test_a_rare_reward_is_not_huge_in_the_critics_units():
    scale, rewards = RewardScale(), torch.zeros(1000, 1)
    rewards[-1] = -6
    scale.observe(rewards, rewards != 0, rewards < 1, 0.9)
    assert scale.scale == 2


@pytest.mark.parametrize(
    ("space", "normalized"),
    [
        (Box(0, 1, (3,)), True),
        (Box(0, 500, (3,), np.int64), True),
        (Box(0, 1, (3,), np.int8), False),
        (Discrete(4), False),
        (Box(0, 255, (7, 7, 3), np.uint8), False),
        (Box(0, 255, (40, 40), np.uint8), False),
        (Box(0, 1, (3, 9, 9)), False),
    ],
    ids=str,
)
def test_masks_categories_and_images_are_never_normalised(space, normalized):
    modules = encoder_for(codec_for(space, "obs"), normalize=True).modules()
    assert any(isinstance(module, ObservationNormalizer) for module in modules) == normalized


@pytest.mark.parametrize(("height", "width", "features"), [(7, 7, 128), (84, 60, 512)])
def test_both_channel_orders_give_the_same_features(height, width, features):
    first, last = (
        encoder_for(codec_for(Box(0, 255, s, np.uint8), ""), True) for s in [(3, height, width), (height, width, 3)]
    )
    last.load_state_dict(first.state_dict())
    images = torch.randint(256, (2, 3, height, width), dtype=torch.uint8)
    assert first(images).shape == (2, features)
    torch.testing.assert_close(first(images), last(images.permute(0, 2, 3, 1)))


def test_moments_taken_in_blocks_are_those_of_the_whole(monkeypatch):
    monkeypatch.setattr("rlpolicy.networks.normalizers._BLOCK_NUMBERS", 6)
    values = torch.randn(5, 3, 2, generator=torch.Generator().manual_seed(0)) + 100
    valid = torch.tensor([[0, 0, 0], [1, 0, 1], [0, 0, 0], [1, 1, 1], [0, 1, 0]], dtype=torch.bool)
    found, rows = Moments.of(values, valid), values[valid].double().numpy()
    assert found.count == 6
    np.testing.assert_allclose([found.mean, found.variance], [rows.mean(0), rows.var(0)], rtol=1e-12)
