"Wasserstein attention as a function and a layer for other models: masks, lengths and wrong shapes."

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from wvit.nn import Gaussian, WassersteinAttention, w2_squared, wasserstein_attention
from wvit.nn.layers import RelativeBias
from wvit.nn.score_variants import KLAttention, L2Attention, PositionAttention

LAYER_CLASSES = {
    "wasserstein": WassersteinAttention,
    "kl": KLAttention,
    "l2": L2Attention,
    "position": PositionAttention,
}


def create_gaussian(*shape):
    return Gaussian(torch.randn(shape), torch.ones(shape))


def create_layer_and_tokens(kind, token_count, rel_pos=None):
    torch.manual_seed(0)
    layer = LAYER_CLASSES[kind](12, 3, dropout=0.0, rel_pos=rel_pos)
    token_shape = (2, 12) if isinstance(layer, WassersteinAttention) else (12,)
    return layer, torch.randn(3, token_count, *token_shape)


def compute_reference_attention(q, k, v, **mask_options):
    "Apply PyTorch's attention to −W2² = [2a, −‖a‖², −1]·[b, 1, ‖b‖²], with identity values for the weights."
    a, b = (torch.cat([g.mean, g.std], -1) for g in (q, k))
    norm_a, norm_b = (t.square().sum(-1, keepdim=True) for t in (a, b))
    a = torch.cat([2 * a, -norm_a, -torch.ones_like(norm_a)], -1)
    b = torch.cat([b, torch.ones_like(norm_b), norm_b], -1)
    assert_close(a @ b.mT, -w2_squared(q.map(lambda t: t.unsqueeze(-2)), k.map(lambda t: t.unsqueeze(-3))))
    identity = torch.eye(b.shape[-2], dtype=b.dtype).expand(*b.shape[:-2], -1, -1)
    weights = scaled_dot_product_attention(a, b, identity, scale=q.mean.shape[-1] ** -0.5, **mask_options)
    return Gaussian(weights @ v.mean, weights.square() @ v.var)


@given(
    st.integers(0, 10_000),
    st.integers(1, 5),
    st.integers(1, 5),
    st.sampled_from(["boolean", "float", "padding", "causal"]),
)
def test_masks_match_scaled_dot_product_attention(seed, query_count, key_count, kind):
    torch.manual_seed(seed)
    inputs = [
        torch.randn(2, 2, 3, n, 4).double().requires_grad_() for n in (query_count, key_count, key_count)
    ]
    allowed = torch.rand(3, query_count, key_count) < 0.5  # often masks every key of a query
    mask_options = {
        "boolean": {"attn_mask": allowed},
        "float": {"attn_mask": torch.randn(allowed.shape).double().masked_fill(~allowed, -torch.inf)},
        "padding": {"attn_mask": torch.rand(2, 1, 1, key_count) < 0.5},
        "causal": {"is_causal": True},
    }[kind]

    def compute_output_and_gradients(attention):
        output = attention(*(Gaussian.from_raw(*pair) for pair in inputs), **mask_options)
        return *output, *torch.autograd.grad(output.mean.sin().sum() + output.var.cos().sum(), inputs)

    assert_close(
        compute_output_and_gradients(wasserstein_attention),
        compute_output_and_gradients(compute_reference_attention),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("boolean", [True, False])
def test_fully_masked_query_returns_zeros_and_finite_gradients(dtype, boolean):
    inputs = torch.randn(3, 2, 1, 2, 3, 4, dtype=dtype, requires_grad=True)
    allowed = torch.tensor([[False], [True], [True]]).expand(3, 3)
    float_mask = torch.zeros(3, 3, dtype=dtype).masked_fill(~allowed, -torch.inf).requires_grad_()
    output = wasserstein_attention(
        *(Gaussian.from_raw(*pair) for pair in inputs), allowed if boolean else float_mask
    )
    assert not output.mean[:, :, 0].any() and not output.var[:, :, 0].any() and output.var[:, :, 1:].all()
    (output.mean.sum() + output.std.sum()).backward()  # includes the square root of a zero variance
    assert inputs.grad.isfinite().all() and (boolean or float_mask.grad.isfinite().all())


def test_mask_bias_and_is_causal_combine():
    q, k, v, bias = (
        create_gaussian(1, 2, 4, 3),
        create_gaussian(1, 2, 4, 3),
        create_gaussian(1, 2, 4, 5),
        torch.randn(2, 4, 4),
    )
    padding = torch.tensor([False, True, True, True])
    combined_mask = bias.masked_fill(~(padding & torch.ones(4, 4, dtype=torch.bool).tril()), -torch.inf)
    actual = wasserstein_attention(q, k, v, padding, is_causal=True, bias=bias)
    assert_close([*actual], [*wasserstein_attention(q, k, v, combined_mask)])


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"q": torch.zeros(2, 3, 4, 8)}, TypeError, "q must be a Gaussian"),
        ({"k": create_gaussian(8)}, ValueError, r"k must have shape \(..., tokens, width\)"),
        ({"k": create_gaussian(2, 3, 6, 7)}, ValueError, r"same width.*\(2, 3, 6, 7\)"),
        ({"v": create_gaussian(2, 3, 5, 8)}, ValueError, r"same number of tokens.*\(2, 3, 5, 8\)"),
        ({"v": create_gaussian(2, 2, 6, 8)}, ValueError, "batch and head axes"),
        ({"attn_mask": torch.ones(2, 6) > 0}, ValueError, r"attn_mask of shape \(2, 6\).*\(2, 3, 4, 6\)"),
        ({"attn_mask": torch.zeros(5, 1, 1, 4, 6)}, ValueError, "attn_mask of shape"),
        ({"attn_mask": torch.ones(4, 6, dtype=torch.long)}, TypeError, "boolean .* or float"),
        ({"bias": torch.zeros(3, 6, 4)}, ValueError, "bias of shape"),
    ],
)
def test_invalid_argument_is_named_in_error(overrides, error, message):
    arguments = {
        "q": create_gaussian(2, 3, 4, 8),
        "k": create_gaussian(2, 3, 6, 8),
        "v": create_gaussian(2, 3, 6, 8),
    }
    with pytest.raises(error, match=message):
        wasserstein_attention(**arguments | overrides)


def test_layer_reports_invalid_shape():
    with pytest.raises(ValueError, match=r"width=10 .* heads=3"):
        WassersteinAttention(10, 3)
    with pytest.raises(ValueError, match=r"\(batch, tokens, 2, 12\), got \(2, 5, 12\)"):
        WassersteinAttention(12, 3)(torch.zeros(2, 5, 12))
    with pytest.raises(ValueError, match=r"bias of shape \(3, 4, 4\)"):
        WassersteinAttention(12, 3, rel_pos=RelativeBias(2, 3))(torch.zeros(2, 5, 2, 12))


@pytest.mark.parametrize("kind", ["wasserstein", "kl", "l2"])
def test_padding_does_not_change_output(kind):
    (layer, tokens), lengths = create_layer_and_tokens(kind, token_count=5), torch.tensor([5, 2, 0])
    output = layer(tokens, (torch.arange(5) < lengths[:, None])[:, None, None])
    assert_close(output[1:2, :2], layer(tokens[1:2, :2]))
    assert_close(output[:1], layer(tokens[:1]))
    output.sum().backward()  # includes the empty sequence
    assert all(p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize("kind", LAYER_CLASSES)
@pytest.mark.parametrize("mask_kind", ["boolean", "float", "causal"])
def test_masked_keys_do_not_affect_output(kind, mask_kind):
    layer, tokens = create_layer_and_tokens(kind, token_count=4, rel_pos=RelativeBias(2, 3))
    mask_options = {
        "boolean": {"attn_mask": torch.arange(4) < 3},
        "float": {"attn_mask": torch.tensor([0, 0, 0, -torch.inf])},
        "causal": {"is_causal": True},
    }[mask_kind]
    modified = tokens.clone()
    modified[:, 3] += 1
    assert_close(layer(modified, **mask_options)[:, :3], layer(tokens, **mask_options)[:, :3])
    assert not torch.allclose(layer(modified)[:, :3], layer(tokens)[:, :3], atol=1e-3)


@pytest.mark.parametrize("kind", LAYER_CLASSES)
def test_layer_has_finite_gradients_for_fully_masked_queries(kind):
    layer, tokens = create_layer_and_tokens(kind, token_count=4, rel_pos=RelativeBias(2, 3))
    layer(tokens, attn_mask=torch.arange(4)[:, None] > 0).sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())


def test_kl_attention_is_finite_for_vanishing_key_variance():
    layer, tokens = create_layer_and_tokens("kl", token_count=4)
    torch.nn.init.constant_(layer.qkv_var.bias, -200)
    output = layer(tokens)
    output.sum().backward()
    assert output.isfinite().all() and all(p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize("kind", ["wasserstein", "kl"])
def test_masked_cross_attention_compiles_without_graph_break(kind):
    layer = LAYER_CLASSES[kind](12, 3)
    arguments = {"tokens": torch.randn(2, 3, 2, 12), "context": torch.randn(2, 5, 2, 12), "is_causal": True}
    arguments["attn_mask"] = torch.arange(5) > 0
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(**arguments), layer(**arguments))


def test_compiled_layer_has_same_variance_gradient():
    torch.manual_seed(0)
    layer, tokens = WassersteinAttention(12, 3), torch.randn(2, 5, 2, 12)

    def compute_gradients(forward):
        return torch.autograd.grad(forward(tokens).square().sum(), layer.qkv_var.weight)

    assert compute_gradients(layer)[0].any()
    assert_close(
        compute_gradients(torch.compile(layer, fullgraph=True, backend="aot_eager")), compute_gradients(layer)
    )
