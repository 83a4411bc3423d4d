"""Attention, in the ways that people write it."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prune_kit
from prune_kit.callbacks import PruningCallback
from prune_kit.graph.tracer import count_macs
from tests.callbacks.helpers import Module, fit, samples
from tests.graph.helpers import calibrated_errors, halved, reloaded
from tests.helpers import Net, macs, relative_error

WIDTH, HEADS, TOKENS = 32, 4, 5


def by_hand(q, k, v, bias=0):
    return (q @ k.mT * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v


def fused(net, x):
    batch, tokens, _ = x.shape
    q, k, v = net.qkv(x).reshape(batch, tokens, 3, net.heads, net.size).permute(2, 0, 3, 1, 4).unbind(0)
    return net.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, tokens, net.inner))


def product_of_attributes(net, x):
    qkv = net.qkv(x).view(len(x), TOKENS, 3, net.heads, -1).permute(2, 0, 3, 1, 4)
    return net.out(by_hand(qkv[0], qkv[1], qkv[2]).transpose(1, 2).reshape(len(x), TOKENS, net.heads * net.size))


def split(net, x):
    q, k, v = (part.unflatten(-1, (-1, net.size)).transpose(1, 2) for part in net.qkv(x).split(net.inner, 2))
    return net.out(by_hand(q, k, v).transpose(1, 2).flatten(2))


def einsum(net, x):
    q, k, v = (part.unflatten(-1, (net.heads, -1)) for part in net.qkv(x).chunk(3, -1))
    shares = torch.einsum("bihd,bjhd->bhij", q, k).softmax(-1)
    return net.out(torch.einsum("...hij,...jhd->...ihd", shares, v).flatten(2))


def heads_in_the_batch(net, x):
    parts = net.qkv(x.transpose(0, 1)).chunk(3, -1)
    q, k, v = (part.reshape(TOKENS, len(x) * net.heads, net.size).transpose(0, 1) for part in parts)
    mixed = torch.bmm(torch.bmm(q, k.mT).softmax(-1), v)
    return net.out(mixed.transpose(0, 1).reshape(TOKENS, len(x), -1)).transpose(0, 1)


def position_table(net, x):
    q, k, v = net.qkv(x).view(len(x), TOKENS, 3, net.heads, -1).permute(2, 0, 3, 1, 4)
    offsets = torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)
    mixed = F.scaled_dot_product_attention(q, k, v, (net.table[offsets] + net.buckets(offsets.abs())).permute(2, 0, 1))
    return net.out(mixed.transpose(1, 2).flatten(2))


def normed_heads(net, x):
    q, k, v = net.qkv(x).view(len(x), TOKENS, 3, net.heads, -1).permute(2, 0, 3, 1, 4)
    q, k = F.layer_norm(q, [net.size]), k * (k.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return net.out(by_hand(q, k, F.normalize(v, dim=-1)).transpose(1, 2).flatten(2))


def attention(forward, width=WIDTH):
    layers = {"qkv": nn.Linear(width, 3 * WIDTH), "out": nn.Linear(WIDTH, width)}
    layers["buckets"] = nn.Embedding(TOKENS, HEADS)
    table = nn.Parameter(torch.randn(2 * TOKENS, HEADS))
    return Net(forward, **layers, table=table, heads=HEADS, size=WIDTH // HEADS, inner=WIDTH, layer_index=HEADS)


STYLES = [fused, product_of_attributes, split, einsum, heads_in_the_batch, position_table, normed_heads]


@pytest.mark.parametrize("forward", STYLES)
def test_the_weakest_heads_go(forward, tmp_path):
    model = attention(forward)
    with torch.no_grad():
        model.qkv.weight.view(3, HEADS, -1)[:, [0, 2]] *= 0.1
    expected = model.out.weight.view(WIDTH, HEADS, -1)[:, [1, 3]].flatten(1).clone()
    pruner, small = halved(model, TOKENS, WIDTH)
    assert torch.equal(small.out.weight, expected)
    assert (small.heads, small.size, small.layer_index) == (2, 8, HEADS)
    assert small.buckets.embedding_dim == (2 if forward is position_table else HEADS)
    assert type(small.heads) is type(model.heads) is int
    summary, x = pruner.summary(), torch.randn(2, TOKENS, WIDTH)
    assert [(group["dimension"], group["width"], group["kept"]) for group in summary["groups"]] == [("heads", 32, 16)]
    assert summary["macs"]["kept"] == 2 * TOKENS * (4 * WIDTH * 16 + 2 * TOKENS * 16) == summary["macs"]["dense"] // 2
    assert torch.equal(reloaded(small, attention(forward), tmp_path)(x), small(x))


@pytest.mark.parametrize("sharing", ["flag", "interleave", "expand"])
def test_a_shared_key_head_goes_with_its_query_heads(sharing):
    def forward(net, x):
        q, k, v = (layer(x).unflatten(2, (-1, 4)).transpose(1, 2) for layer in (net.q, net.k, net.v))
        if sharing == "interleave":
            k, v = (part.repeat_interleave(net.copies, 1) for part in (k, v))
        elif sharing == "expand":
            k, v = (part[:, :, None].expand(-1, -1, net.copies, -1, -1).flatten(1, 2) for part in (k, v))
        return net.out(F.scaled_dot_product_attention(q, k, v, enable_gqa=sharing == "flag").transpose(1, 2).flatten(2))

    layers = {name: nn.Linear(WIDTH, size) for name, size in {"q": 32, "k": 16, "v": 16, "out": 32}.items()}
    _, small = halved(Net(forward, **layers, copies=2), TOKENS, WIDTH)
    assert (small.q.out_features, small.k.out_features, small.v.out_features, small.copies) == (16, 8, 8, 2)


def with_mlp(forward):
    return nn.Sequential(attention(forward), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, 3))


def test_heads_that_the_code_pins_stay_whole_with_the_reason():
    def forward(net, x):
        q, k, v = net.qkv(x).view(len(x), TOKENS, 3, net.heads, -1).permute(2, 0, 3, 1, 4)
        return net.out(by_hand(q, k, v).transpose(1, 2).reshape(x.shape))

    pruner, small = halved(with_mlp(forward), TOKENS, WIDTH, pinned=True)
    assert "reshape in 0 asks for the shape [2, 5, 32]" in pruner.protected["0.qkv"]
    assert (small[0].heads, small[2].out_features) == (HEADS, 32)


@pytest.mark.parametrize(("dimensions", "widths"), [(None, (2, 32)), (["heads"], (1, 64)), (["channels"], (4, 16))])
def test_only_the_dimensions_that_are_named_are_cut(dimensions, widths):
    sparsity = 0.25 if dimensions == ["heads"] else 0.5
    _, small = halved(with_mlp(fused), TOKENS, WIDTH, dimensions=dimensions, sparsity=sparsity)
    assert (small[0].heads, small[2].out_features) == widths


def test_a_refusal_points_to_the_dimension_that_was_left_out():
    with pytest.raises(ValueError, match=r"no channels that can be pruned.\n.*has heads.*`dimensions`"):
        prune_kit.Pruner(attention(fused), torch.randn(1, TOKENS, WIDTH), sparsity=0.5, dimensions=["channels"])


def test_heads_are_scored_and_refitted_on_calibration_data():
    plain, refitted = calibrated_errors(attention(fused), TOKENS, WIDTH, sparsity=0.5)
    assert refitted < 0.6 * plain


CAUSAL = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
USES = {
    "self": ({}, lambda mha, x: mha(x, x, x)[0]),
    "no weights": ({"bias": False}, lambda mha, x: mha(x, x, x, need_weights=False)[0]),
    "cross": ({}, lambda mha, x: mha(x[:, :2], x, x.flip(1))[0]),
    "other widths": ({"kdim": 6, "vdim": 7}, lambda mha, x: mha(x, x[..., :6], x[..., :7])[0]),
    "sequence first": ({"batch_first": False}, lambda mha, x: mha(x, x, x)[0]),
    "unbatched": ({}, lambda mha, x: mha(*[x[0]] * 3, key_padding_mask=CAUSAL[2])[0]),
    "causal": ({}, lambda mha, x: mha(x, x, x, attn_mask=CAUSAL, is_causal=True, need_weights=False)[0]),
    "added keys": (
        {"add_bias_kv": True, "add_zero_attn": True},
        lambda mha, x: mha(x, x, x, CAUSAL[: len(x)], attn_mask=CAUSAL)[0],
    ),
}


@pytest.mark.parametrize("name", USES)
def test_pytorchs_own_attention(name, tmp_path):
    options, use = USES[name]

    def build():
        mha = nn.MultiheadAttention(WIDTH, HEADS, **({"batch_first": True} | options))
        return Net(lambda net, x: use(net.mha, x), mha=mha)

    pruner, small = halved(model := build(), TOKENS, WIDTH)
    x = torch.randn(2, TOKENS, WIDTH)
    assert isinstance(small.mha, nn.MultiheadAttention) and small.state_dict().keys() == model.state_dict().keys()
    assert (small.mha.num_heads, small.mha.embed_dim, small.mha.out_proj.in_features) == (2, WIDTH, 16)
    assert pruner.summary()["macs"]["kept"] == macs(small, x) == macs(model, x) // 2
    assert torch.equal(reloaded(small, build(), tmp_path)(x), small(x))
    assert halved(small, TOKENS, WIDTH)[1].mha.num_heads == 1


def test_pytorchs_own_attention_loses_outputs_alone():
    mha = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
    model = Net(lambda net, x: net.out(net.mha(x, x, x)[0]), mha=mha, out=nn.Linear(WIDTH, 2))
    _, small = halved(model, TOKENS, WIDTH, dimensions=["channels"], sparsity=0.25)
    assert (small.mha.num_heads, small.mha.out_proj.out_features) == (HEADS, 16)


def test_a_subclass_of_it_keeps_its_class_and_its_heads():
    class Own(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x)[0]

    model = nn.Sequential(Own(WIDTH, HEADS), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 16), nn.Linear(16, 2))
    pruner, small = halved(model, TOKENS, WIDTH)
    assert type(small[0]) is Own and "fill the embedding" in pruner.protected["0.in_proj_weight"]


def test_training_goes_on_after_heads_shrink_in_place(tmp_path):
    def build():
        module = Module(torch.optim.Adam)
        torch.manual_seed(0)
        encoder = nn.TransformerEncoderLayer(WIDTH, HEADS, 64, dropout=0, batch_first=True)
        layers = [nn.Flatten(2), nn.Linear(36, WIDTH), encoder, attention(fused), nn.Flatten(), nn.Linear(96, 4)]
        module.network = nn.Sequential(*layers)
        return module

    def run(shrink):
        callback = PruningCallback(keep_macs=0.6, start_epoch=0, end_epoch=1, shrink_at_target=shrink, recover=0)
        fit(module := build(), callback, precision="64-true", max_epochs=3).save_checkpoint(tmp_path / "last.ckpt")
        return module.network.eval(), prune_kit.load(build().double(), tmp_path / "last.ckpt").network.eval()

    (masked, loaded), (shrunk, _), images = run(False), run(True), samples()[0].double()
    assert (loaded[2].self_attn.num_heads, loaded[3].heads) == (shrunk[2].self_attn.num_heads, shrunk[3].heads) < (4, 4)
    assert max(relative_error(other(images), masked(images)) for other in (shrunk, loaded)) < 1e-5


def test_heads_whose_weights_are_read_stay():
    mha = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
    with pytest.raises(ValueError, match="mean in mha reduces across them"):
        prune_kit.Pruner(Net(lambda net, x: net.mha(x, x, x), mha=mha), torch.randn(1, TOKENS, WIDTH), sparsity=0.5)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:`torch.jit")
def test_the_encoders_fast_paths_stay_right(device):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, HEADS, 64, batch_first=True), 2).to(device).eval()
    x, padding = torch.randn(3, TOKENS, WIDTH, device=device), CAUSAL[1:4].to(device)
    pruner = prune_kit.Pruner(model, x, example_kwargs={"src_key_padding_mask": padding}, sparsity=0.5)
    pruner.step(1.0)
    small = pruner.shrink()
    assert [layer.self_attn.num_heads for layer in small.layers] == [2, 2]
    torch.save(small, file := io.BytesIO())
    file.seek(0)
    with torch.no_grad():
        for masks in ({}, {"src_key_padding_mask": padding}, {"mask": CAUSAL.to(device)}):
            assert relative_error(small(x, **masks), model(x, **masks)) < 1e-4
        others = [torch.load(file, weights_only=False), copy.deepcopy(small), torch.jit.script(small)]
        for other in (*others, torch.export.export(small, (x,)).module()):
            assert relative_error(other(x), small(x)) < 1e-5


def test_attention_counts_the_same_on_every_device(device):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 64, batch_first=True).to(device)
    each_token = 4 * WIDTH * WIDTH + 2 * TOKENS * WIDTH + 2 * WIDTH * 64
    assert count_macs(layer, torch.randn(2, TOKENS, WIDTH)) == 2 * TOKENS * each_token


def test_a_language_model_that_returns_its_cache_goes_on_generating():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_embd=32, n_layer=1, n_head=4, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(20, (2, 6))
    pruner = prune_kit.Pruner(model, tokens, keep_macs=0.4)
    pruner.step(1.0)
    small = pruner.shrink()
    assert small.transformer.h[0].attn.num_heads < 4
    cache = small(tokens[:, :5]).past_key_values
    assert relative_error(small(tokens[:, 5:], past_key_values=cache).logits, model(tokens).logits[:, 5:]) < 1e-5
