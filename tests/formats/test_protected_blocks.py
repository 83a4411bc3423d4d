"""A saved run goes on without a block that it removed, even if a new run would keep that block."""

import copy
from functools import partial

import pytest
import torch

import prune_kit
from tests.formats.decoder import EARLIER, IDS, OPTIONS, Decoder, fit
from tests.helpers import same_state

BLOCK = "network.model.layers.0.self_attn"
OTHER_BLOCKS = ["*.mlp.*", "*.layers.1.*"]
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


def waiting(model):
    """Its target needs the block, since no other may go."""
    with pytest.warns(UserWarning, match="(?s)key-value cache.*load_state_dict"):
        return prune_kit.Pruner(model, IDS[:2], **OPTIONS, ignore=OTHER_BLOCKS)


def test_a_pruner_resumes_a_target_that_needs_the_block():
    state, weights, expected = torch.load(EARLIER / "decoder-2.pt")
    pruner, optimizer = waiting(model := Decoder().eval()), torch.optim.SGD(model.parameters(), 0.1)
    pruner.attach(optimizer)
    with pytest.warns(UserWarning, match=WARNING):
        pruner.load_state_dict(state)
    model.load_state_dict(weights)
    torch.testing.assert_close(pruner.shrink()(IDS), expected, rtol=1e-4, atol=1e-5)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert not any(weight.any() for weight in model.get_submodule(BLOCK).parameters())


def test_a_new_run_with_that_target_fails_before_a_weight_moves():
    pruner, optimizer = waiting(model := Decoder().eval()), torch.optim.SGD(model.parameters(), 0.1)
    before = copy.deepcopy(model.state_dict())
    pruner.attach(optimizer)
    model.training_step(IDS).backward()
    uncut = partial(pruner.load_state_dict, pruner.state_dict())
    for action in (uncut, optimizer.step, partial(pruner.step, 0.0), partial(pruner.step, 1.0, calibration=[IDS])):
        with pytest.raises(ValueError, match="key-value cache"):
            action()
    assert same_state(model, before)


def test_a_target_that_no_release_reaches_is_refused_at_once():
    with pytest.raises(ValueError, match="key-value cache"):
        prune_kit.Pruner(Decoder().eval(), IDS[:2], **OPTIONS | {"keep_macs": 0.3}, ignore=OTHER_BLOCKS)


def test_a_block_that_is_now_ignored_is_still_refused():
    pruner = prune_kit.Pruner(Decoder().eval(), IDS[:2], **OPTIONS, ignore=f"{BLOCK}.q_proj")
    with pytest.raises(ValueError, match="must now stay whole"):
        pruner.load_state_dict(torch.load(EARLIER / "decoder-2.pt")[0])


@pytest.mark.parametrize("ignore", [[], OTHER_BLOCKS], ids=["other blocks can go", "no other can"])
def test_a_checkpoint_resumes(ignore):
    with pytest.warns(UserWarning, match=WARNING):
        trainer = fit(3, path := EARLIER / "decoder-2.ckpt", ignore=ignore)
    resumed, saved = trainer.lightning_module.state_dict(), prune_kit.load(Decoder(), path).state_dict()
    assert trainer.global_step == 6 and not any(key.startswith(BLOCK) for key in resumed)
    torch.testing.assert_close(resumed, saved, rtol=0, atol=5e-3)
