"""A saved run goes on without a block that it removed, even if a new run would keep that block."""

import pytest
import torch

import prune_kit
from tests.formats.decoder import EARLIER, IDS, OPTIONS, Decoder, fit

BLOCK = "network.model.layers.0.self_attn"
WARNING = rf"has removed {BLOCK} .* key-value cache"


def test_a_pruner_opens_the_state_and_its_own_next_one():
    state, weights, expected = torch.load(EARLIER / "decoder-2.pt")
    for _ in range(2):
        pruner = prune_kit.Pruner(model := Decoder().eval(), IDS[:2], **OPTIONS)
        assert f"{BLOCK} (block)" in pruner.protected
        with pytest.warns(UserWarning, match=WARNING):
            pruner.load_state_dict(state)
        model.load_state_dict(weights)
        small, state = pruner.shrink(), pruner.state_dict()
        assert f"{BLOCK} (block)" not in pruner.protected and not list(small.get_submodule(BLOCK).parameters())
        torch.testing.assert_close(small(IDS), expected, rtol=1e-4, atol=1e-5)


def test_a_block_that_is_now_ignored_is_still_refused():
    pruner = prune_kit.Pruner(Decoder().eval(), IDS[:2], **OPTIONS, ignore=f"{BLOCK}.q_proj")
    with pytest.raises(ValueError, match="must now stay whole"):
        pruner.load_state_dict(torch.load(EARLIER / "decoder-2.pt")[0])


@pytest.mark.parametrize("ignore", [[], ["*.mlp.*", "*.layers.1.*"]], ids=["other blocks can go", "no other can"])
def test_a_checkpoint_resumes(ignore):
    with pytest.warns(UserWarning, match=WARNING):
        trainer = fit(3, path := EARLIER / "decoder-2.ckpt", ignore=ignore)
    resumed, saved = trainer.lightning_module.state_dict(), prune_kit.load(Decoder(), path).state_dict()
    assert trainer.global_step == 6 and not any(key.startswith(BLOCK) for key in resumed)
    torch.testing.assert_close(resumed, saved, rtol=0, atol=5e-3)
