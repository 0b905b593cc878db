from pathlib import Path

import torch

import rlpolicy as rp
from tests.toys import Counter, fit

SECRET = "sk-4f9a8b7c6d5e4f3a2b1c"


def test_a_credential_in_the_wrappers_of_an_old_checkpoint_is_not_saved_again():
    fit(rp.PPO(), Counter).save_checkpoint("old.ckpt")
    checkpoint = torch.load("old.ckpt")
    del checkpoint["rlpolicy"]["training_wrappers"]
    checkpoint["rlpolicy"]["data"]["init_args"]["wrappers"] = [{"feeds:Prices": {"api_key": SECRET, "days": 3}}]
    torch.save(checkpoint, "old.ckpt")

    policy = rp.load("old.ckpt")
    [(name, kwargs)] = policy.training_wrappers.wrappers
    assert (name, kwargs["days"]) == ("feeds:Prices", 3)
    assert SECRET not in kwargs["api_key"]
    trainer = rp.Trainer(1, logger=False, enable_checkpointing=False)
    trainer.strategy.connect(policy)
    trainer.save_checkpoint("new.ckpt", weights_only=True)
    assert SECRET.encode() not in Path("new.ckpt").read_bytes()
