"""Multi-query and grouped attention."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prune_kit
from tests.graph.helpers import calibrated_errors, halved, reloaded
from tests.graph.test_heads import by_hand
from tests.helpers import Net, macs, relative_error

WIDTH, TOKENS, SIZE = 24, 5, 6


def copying(copy):
    return lambda net, q, k, v: by_hand(q, copy(net, q, k), copy(net, q, v))


def repeat_kv(net, q, part):
    batch, heads, tokens, size = part.shape
    return (
        part[:, :, None].expand(batch, heads, net.n_rep, tokens, size).reshape(batch, heads * net.n_rep, tokens, size)
    )


def einsum(net, q, k, v):
    shares = torch.einsum("bgrid,bgjd->bgrij", q.unflatten(1, (k.shape[1], -1)), k).softmax(-1)
    return torch.einsum("bgrij,bgjd->bgrid", shares, v).flatten(1, 2)


def grouped(attend):
    return lambda net, q, k, v: attend(q.unflatten(1, (k.shape[1], -1)), k[:, :, None], v[:, :, None]).flatten(1, 2)


STYLES = {
    "flag": lambda net, q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
    "repeat_kv": copying(repeat_kv),
    "interleave": copying(lambda net, q, part: part.repeat_interleave(net.n_rep, 1)),
    "interleave by shape": copying(lambda net, q, part: part.repeat_interleave(q.shape[1] // part.shape[1], 1)),
    "expand by shape": copying(
        lambda net, q, part: part[:, :, None].expand(-1, -1, q.shape[1] // part.shape[1], -1, -1).flatten(1, 2)
    ),
    "tile": copying(lambda net, q, part: part.repeat(1, net.n_rep, 1, 1)),
    "broadcast": grouped(by_hand),
    "broadcast in sdpa": grouped(F.scaled_dot_product_attention),
    "einsum": einsum,
}


def attention(attend, keys, copies=4, projection="separate"):
    def forward(net, x):
        if projection == "by group":
            groups = net.qkv(x).view(len(x), TOKENS, net.kv_heads, -1, SIZE)
            parts = groups[..., :-2, :].flatten(2, 3), groups[..., -2, :], groups[..., -1, :]
        elif projection == "fused":
            sizes = [net.heads * SIZE, net.kv_heads * SIZE, net.kv_heads * SIZE]
            parts = [part.unflatten(2, (-1, SIZE)) for part in net.qkv(x).split(sizes, 2)]
        else:
            parts = [layer(x).unflatten(2, (-1, SIZE)) for layer in (net.q, net.k, net.v)]
        return net.out(attend(net, *(part.transpose(1, 2) for part in parts)).transpose(1, 2).flatten(2))

    heads = keys * copies
    counts = {"q": heads, "k": keys, "v": keys} if projection == "separate" else {"qkv": heads + 2 * keys}
    layers = {name: nn.Linear(WIDTH, count * SIZE) for name, count in counts.items()}
    numbers = {"heads": heads, "kv_heads": keys, "size": SIZE, "n_rep": copies, "layer_index": copies}
    return Net(forward, **layers, out=nn.Linear(heads * SIZE, WIDTH), **numbers)


@pytest.mark.parametrize("projection", ["separate", "fused", "by group"])
@pytest.mark.parametrize("keys", [1, 2])
@pytest.mark.parametrize("style", STYLES)
def test_each_key_head_loses_as_many_query_heads(style, keys, projection, tmp_path):
    pruner, small = halved(attention(STYLES[style], keys, projection=projection), TOKENS, WIDTH, dimensions=["heads"])
    assert (small.out.in_features, small.kv_heads, small.n_rep, small.layer_index) == (2 * keys * SIZE, keys, 2, 4)
    x = torch.randn(2, TOKENS, WIDTH)
    assert pruner.summary()["macs"]["kept"] == macs(small, x)
    assert torch.equal(reloaded(small, attention(STYLES[style], keys, projection=projection), tmp_path)(x), small(x))


@pytest.mark.parametrize("attend", [by_hand, F.scaled_dot_product_attention])
def test_a_single_key_head_is_broadcast_over_the_strongest_query_heads(attend):
    model = attention(lambda net, *parts: attend(*parts), 1)
    with torch.no_grad():
        model.q.weight.view(4, -1)[[0, 2]] *= 0.1
    expected = model.q.weight.view(4, SIZE, WIDTH)[[1, 3]].flatten(0, 1).clone()
    _, small = halved(model, TOKENS, WIDTH)
    assert torch.equal(small.q.weight, expected) and torch.equal(small.k.weight, model.k.weight)


@pytest.mark.parametrize("style", STYLES)
def test_many_key_heads_go_with_their_few_query_heads(style):
    _, small = halved(attention(STYLES[style], 4, copies=2), TOKENS, WIDTH, dimensions=["heads"])
    assert (small.q.out_features, small.k.out_features, small.n_rep) == (4 * SIZE, 2 * SIZE, 2)


def test_key_heads_go_where_the_code_fixes_the_number_of_copies():
    _, small = halved(attention(copying(lambda net, q, part: part.repeat_interleave(4, 1)), 2), TOKENS, WIDTH)
    assert (small.q.out_features, small.k.out_features, small.n_rep) == (4 * SIZE, SIZE, 4)


@pytest.mark.parametrize("projection", ["separate", "fused"])
@pytest.mark.parametrize(("keys", "copies"), [(1, 4), (2, 4), (4, 2)])
def test_a_bare_state_dict_tells_which_heads_went(keys, copies, projection, tmp_path):
    _, small = halved(attention(STYLES["repeat_kv"], keys, copies, projection), TOKENS, WIDTH)
    torch.save(dict(small.state_dict()), tmp_path / "bare.pt")
    loaded = prune_kit.load(attention(STYLES["repeat_kv"], keys, copies, projection), tmp_path / "bare.pt")
    assert (loaded.heads, loaded.kv_heads, loaded.n_rep) == (keys * copies // 2, small.kv_heads, small.n_rep)
    assert torch.equal(loaded(x := torch.randn(2, TOKENS, WIDTH)), small(x))


def test_query_heads_are_refitted():
    plain, refitted = calibrated_errors(attention(STYLES["flag"], 2), TOKENS, WIDTH, sparsity=0.5)
    assert refitted < 0.6 * plain


DECODERS = {
    "multi-query": ("Llama", {"num_key_value_heads": 1}),
    "grouped": ("Llama", {"num_key_value_heads": 2}),
    "grouped, eager": ("Llama", {"num_key_value_heads": 2, "attn_implementation": "eager"}),
    "fused multi-query": ("GPTBigCode", {}),
    "fused, counted by the config": ("Phi3", {"num_key_value_heads": 2, "intermediate_size": 16}),
    "fused by heads": ("Falcon", {}),
    "fused by groups": ("Falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
}


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_generates_alike_with_and_without_its_cache(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    family, fields = DECODERS[name]
    hidden = fields.get("intermediate_size", 32)  # so that the MLP has as many channels as the heads have
    sizes = {"vocab_size": 20, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 8}
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}

    def build():
        config = getattr(transformers, f"{family}Config")(**sizes, **tokens, **fields, initializer_range=0.3)
        config.update(dict.fromkeys(["intermediate_size", "n_inner", "ffn_hidden_size"], hidden))
        return getattr(transformers, f"{family}ForCausalLM")(config).eval()

    model, ids = build(), torch.randint(1, 20, (2, 6))
    pruner = prune_kit.Pruner(model, ids, sparsity=0.25, dimensions=["heads"])
    pruner.step(1.0)
    small = pruner.shrink()
    assert [(group["width"], group["kept"]) for group in pruner.summary()["groups"][:1]] == [(32, 16)]
    assert small(ids).past_key_values.layers[0].keys.shape == model(ids).past_key_values.layers[0].keys.shape

    def generated(network, **options):
        padding = torch.tensor([[1] * 6, [0] * 2 + [1] * 4])  # a mask takes another path than the example did
        settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(network.generate(ids, attention_mask=padding, **settings, **options).logits)

    expected = generated(model)
    assert relative_error(generated(small, use_cache=False), expected) < 1e-4
    torch.save(dict(small.state_dict()), tmp_path / "bare.pt")
    for network in (small, reloaded(small, build(), tmp_path), prune_kit.load(build(), tmp_path / "bare.pt")):
        assert relative_error(generated(network), expected) < 1e-4


@pytest.mark.parametrize("keys", [2, 4])
def test_a_layer_that_counts_its_heads_by_the_shared_config_gets_its_own_count(keys):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
    config = transformers.Phi3Config(**sizes, num_attention_heads=8, num_key_value_heads=keys, eos_token_id=1)
    model, ids = transformers.Phi3ForCausalLM(config).eval(), torch.randint(20, (2, 6))
    pruner = prune_kit.Pruner(model, ids, sparsity=0.125, dimensions=["heads"], ignore="model.layers.1")
    pruner.step(1.0)
    pruner.shrink_in_place()
    counts = [layer.self_attn.config.num_attention_heads for layer in model.model.layers]
    assert counts[0] < counts[1] == config.num_attention_heads == 8
    small = pickle.loads(pickle.dumps(model))
    small.set_attn_implementation("eager")
    assert [one.shape[1] for one in small(ids, output_attentions=True).attentions] == counts
    assert relative_error(small(ids).logits, model(ids).logits) < 1e-5


def test_a_state_that_has_cut_key_heads_goes_on_so():
    """Release 0.2.0 wrote it."""
    state, weights, x, expected = torch.load(Path(__file__).parents[1] / "formats/earlier/pruner-grouped-2.pt")
    for _ in range(2):
        (model := attention(STYLES["repeat_kv"], 2)).load_state_dict(weights)
        pruner = prune_kit.Pruner(model, x, sparsity=0.5, round_to=1)
        pruner.load_state_dict(state)
        small, state = pruner.shrink(), pruner.state_dict()
        assert (small.kv_heads, small.n_rep) == (1, 4) and relative_error(small(x), expected) < 1e-5
