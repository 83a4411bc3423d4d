"""A failure here means that PyTorch changed a private name that prune_kit/compat/pytorch.py relies on."""

import argparse

import pytest
import torch
from torch import nn

from prune_kit.compat import pytorch
from prune_kit.compat.parsers import actions_of


def test_base_classes():
    assert all(issubclass(kind, pytorch.Conv) for kind in (nn.Conv1d, nn.ConvTranspose3d))
    assert all(issubclass(kind, pytorch.BatchNorm) for kind in (nn.BatchNorm1d, nn.SyncBatchNorm))


def test_weight_norm_has_its_own_parametrization():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    assert isinstance(layer.parametrizations.weight[0], pytorch.WeightNormStep)


def test_trees():
    leaves, structure = pytorch.tree_flatten(tree := {"a": [1, (2.0,)]})
    assert leaves == pytorch.tree_leaves(tree) == [1, 2.0] and pytorch.tree_unflatten(leaves, structure) == tree
    assert pytorch.tree_map_only(int, str, tree) == {"a": ["1", (2.0,)]}


def test_a_modules_own_dicts_are_live():
    model = nn.Sequential(norm := nn.BatchNorm1d(2), norm)
    pytorch.own_parameters(norm)["bias"] = pytorch.own_buffers(norm)["running_mean"] = None
    pytorch.invalidate_guards(norm)
    norm.register_forward_pre_hook(print)
    assert norm.bias is None and norm.running_mean is None and norm.weight is not None
    assert list(pytorch.own_children(model)) == ["0", "1"] and list(pytorch.pre_hooks(norm).values()) == [print]


def test_compiled_things_unwrap():
    def function(x):
        return x

    layer = nn.ReLU()
    assert pytorch.uncompiled_module(torch.compile(layer)) is pytorch.uncompiled_module(layer) is layer
    assert pytorch.uncompiled_function(torch.compile(function)) is function
    assert pytorch.uncompiled_function(function) is None
    with torch._dynamo.config.patch(recompile_limit=2), pytorch.compiling_aside(lambda _: None):
        assert torch._dynamo.config.recompile_limit > 2


def test_library_ops_have_one_name():
    @torch.library.custom_op("compat_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    forms = (twice, torch.ops.compat_test.twice, torch.ops.compat_test.twice.default)
    assert {pytorch.library_op_name(form) for form in forms} == {"compat_test.twice"}
    assert pytorch.library_op_name(torch.relu) is None


def test_tensor_internals():
    weight, plain = torch.ones(2, requires_grad=True), torch.ones(2)
    with pytorch.below_autograd():
        assert not (weight * 2).requires_grad
    before = pytorch.write_count(plain)
    pytorch.divide_each_([plain], [4])
    assert pytorch.write_count(plain) > before and pytorch.view_base(plain[:1]) is pytorch.view_base(plain) is plain
    assert pytorch.multiply_each([plain], [plain])[0].tolist() == [1 / 16] * 2


@torch.no_grad()
def test_an_encoder_can_be_made_to_call_its_submodules():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    encoder.layers[0].linear1 = encoder.layers[0].linear2 = nn.Identity()
    for module in encoder.modules():
        pytorch.forgo_fused_encoder(module)
    assert encoder(torch.randn(1, 3, 8), src_key_padding_mask=torch.zeros(1, 3).bool()).shape == (1, 3, 8)


@pytest.mark.gpu
def test_streams():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert pytorch.raw_stream(0) == stream.cuda_stream
        pytorch.spin_gpu(200_000_000)
        assert not stream.query()
    stream.synchronize()


def test_a_parser_lists_its_arguments():
    assert [action.dest for action in actions_of(argparse.ArgumentParser())] == ["help"]


def test_a_state_dict_keeps_what_its_hooks_note(tmp_path):
    model = nn.Sequential(nn.ReLU())
    model[0].register_state_dict_post_hook(lambda module, state, prefix, metadata: metadata.update(note=[1]))
    torch.save(model.state_dict(), tmp_path / "state.pt")
    assert pytorch.module_metadata(torch.load(tmp_path / "state.pt"))["0"]["note"] == [1]


def test_a_transform_is_noticed():
    assert torch.vmap(lambda x: x + pytorch.is_transformed())(torch.zeros(1)) and not pytorch.is_transformed()


def test_a_backward_pass_is_told_from_a_forward():
    seen, values = [pytorch.in_backward()], torch.ones(1, requires_grad=True)
    values.register_hook(lambda _: seen.append(pytorch.in_backward()))
    values.sum().backward()
    assert seen == [False, True]
