"""One product in a warehouse: each morning, how many pallets should we order?

Orders take three days and cost a delivery fee. Stock spoils, the supplier's price drifts, and a customer who finds
an empty shelf is lost. The reward is the day's profit in dollars, but what customers notice is the fill rate.
"""

import math

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PALLET, MAX_PALLETS, CAPACITY = 100, 6, 1500  # units, pallets in one order, units in stock and on their way
LEAD_DAYS, FORECAST_DAYS, SUNDAY = 3, 7, 6
SALE_PRICE, USUAL_COST, DELIVERY_FEE, LOST_SALE_COST, MAX_CASH = 30.0, 20.0, 400.0, 5.0, 100_000.0
WEEK = np.array([0.8, 0.8, 0.9, 1.0, 1.3, 1.5, 0.7])


def allowed_orders(obs):
    """Which of 0 to 6 pallets there is room and cash for. The supplier is closed on Sundays."""
    room = CAPACITY - obs["stock"][0] - sum(obs["incoming"])
    affordable = (obs["cash"][0] - DELIVERY_FEE) / obs["unit_cost"][0]
    most = 0 if obs["weekday"] == SUNDAY else max(min(room, affordable), 0) // PALLET
    return np.arange(MAX_PALLETS + 1) <= most


class Warehouse(gym.Env):
    """An episode is `days` long. `volatility` is how far demand strays from the forecast.

    `reset` takes the options `demand` (units on a usual day), `stock` and `cash`; each is drawn if it is not given.
    """

    def __init__(self, volatility=0.3, days=91):
        self.volatility, self.days = volatility, days
        self.action_space = spaces.Discrete(MAX_PALLETS + 1)
        self.observation_space = spaces.Dict(
            stock=spaces.Box(0, CAPACITY, (1,)),
            incoming=spaces.Box(0, MAX_PALLETS * PALLET, (LEAD_DAYS,)),
            forecast=spaces.Box(0, 2000, (FORECAST_DAYS,)),
            unit_cost=spaces.Box(10, 30, (1,)),
            spoilage=spaces.Box(0.01, 0.03, (1,)),
            cash=spaces.Box(0, MAX_CASH, (1,)),
            weekday=spaces.Discrete(7),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng, span = self.np_random, self.days + FORECAST_DAYS
        drawn = {"demand": rng.uniform(60, 140), "stock": rng.integers(300, 700), "cash": rng.uniform(1e4, 4e4)}
        start = drawn | (options or {})
        promotions = np.where(rng.random(span) < 0.05, 2.5, 1.0)
        self.forecast = np.float32(start["demand"] * np.resize(WEEK, span) * promotions)
        # Drawn now, so that every policy meets the same days under one seed.
        self.surprises, self.cost_shocks = rng.standard_normal((2, self.days)).tolist()
        self.stock, self.cash, self.incoming = int(start["stock"]), float(start["cash"]), [0] * LEAD_DAYS
        self.spoilage, self.unit_cost = rng.uniform(0.01, 0.03), USUAL_COST
        self.day = self.wanted = self.sold = 0
        return self.observe(), {}

    def step(self, pallets):
        ordered = int(pallets) * PALLET
        bill = ordered * self.unit_cost + (DELIVERY_FEE if ordered else 0)
        self.stock += self.incoming.pop(0)
        self.incoming.append(ordered)

        surprise = math.exp(self.volatility * self.surprises[self.day] - self.volatility**2 / 2)
        wanted = round(float(self.forecast[self.day]) * surprise)
        sold = min(wanted, self.stock)
        spoiled = round((self.stock - sold) * self.spoilage)
        self.stock -= sold + spoiled
        self.cash = min(max(self.cash + sold * SALE_PRICE - bill, 0), MAX_CASH)
        # Stock is on the books at its usual cost, so an order loses only its fee and what it costs above that.
        profit = sold * SALE_PRICE - bill + (ordered - sold - spoiled) * USUAL_COST - (wanted - sold) * LOST_SALE_COST

        drift = 0.1 * (USUAL_COST - self.unit_cost) + 0.7 * self.cost_shocks[self.day]
        self.unit_cost = min(max(self.unit_cost + drift, 10), 30)
        self.day, self.wanted, self.sold = self.day + 1, self.wanted + wanted, self.sold + sold
        info = {"kpi": {"fill_rate": self.sold / max(self.wanted, 1), "spoiled": spoiled}}
        return self.observe(), profit, False, self.day == self.days, info

    def observe(self):
        self.obs = {
            "stock": np.float32([self.stock]),
            "incoming": np.float32(self.incoming),
            "forecast": self.forecast[self.day : self.day + FORECAST_DAYS].copy(),
            "unit_cost": np.float32([self.unit_cost]),
            "spoilage": np.float32([self.spoilage]),
            "cash": np.float32([self.cash]),
            "weekday": self.day % 7,
        }
        return self.obs

    def action_masks(self):
        return allowed_orders(self.obs)


def rule_of_thumb(obs):
    """The textbook's: order the economic quantity when stock would not last, with a margin, until the next delivery."""
    ahead = obs["forecast"][: LEAD_DAYS + (2 if obs["weekday"] == SUNDAY - 1 else 1)]
    reorder_point = ahead.sum() + 1.65 * 0.3 * np.linalg.norm(ahead)
    if obs["stock"][0] + sum(obs["incoming"]) >= reorder_point:
        return 0
    quantity = math.sqrt(2 * DELIVERY_FEE * obs["forecast"].mean() / (obs["spoilage"][0] * USUAL_COST))
    return min(round(quantity / PALLET), int(allowed_orders(obs).sum()) - 1)
