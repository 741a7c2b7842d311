import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from quantize_cli.calibration.model import attention
from quantize_cli.calibration.model.attention import FastAttention
from quantize_cli.calibration.model.devices import using_torch
from tests.support.arrays import seeded


def fast(*tensors, **options):
    with FastAttention():
        return scaled_dot_product_attention(*tensors, **options)


@seeded(150)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 5), st.integers(1, 70)),
    st.tuples(st.sampled_from([16, 64, 80]), st.sampled_from([16, 48])),
    st.sampled_from(["one token", "causal", "full"]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([None, 0.05, 30.0]),
    st.integers(1, 3),
)
def test_the_kernel_gives_exact_attention_rounded_once(sizes, widths, kind, dtype, scale, threads):
    (samples, key_heads, group, keys), (width, value_width) = sizes, widths
    torch.manual_seed(keys)
    tokens = {"one token": 1, "causal": keys, "full": 3}[kind]
    # As a model hands them over: a transposed projection, and the start of a longer cache.
    query = torch.randn(samples, tokens, key_heads * group, width, dtype=dtype).transpose(1, 2)
    key, value = (torch.randn(samples, key_heads, 90, one, dtype=dtype) for one in (width, value_width))
    key[:, :, keys:] = value[:, :, keys:] = torch.nan
    tensors = query, key[:, :, :keys], value[:, :, :keys]
    options = {"scale": scale, "enable_gqa": True, "is_causal": kind == "causal"}
    with using_torch(threads):
        found = attention._by_kernel(*tensors, **options)
    exact = scaled_dot_product_attention(*(one.double() for one in tensors), **options)
    slack = 1e-3 if scale == 30.0 else 1e-5
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps, atol=slack)


def test_the_kernel_serves_the_call_that_transformers_makes(monkeypatch):
    monkeypatch.delattr(attention, "_by_torch")
    query, key = torch.randn(2, 4, 1, 16), torch.randn(2, 2, 5, 16)
    options = {"attn_mask": None, "dropout_p": 0.0, "scale": 0.2, "is_causal": False, "enable_gqa": True}
    torch.testing.assert_close(
        fast(query, key, key, **options), scaled_dot_product_attention(query, key, key, **options)
    )


@pytest.mark.parametrize("damaged", range(3))
def test_damage_stays_visible(damaged):
    tensors = [torch.randn(1, 1, 1, 16), torch.randn(1, 1, 20, 16), torch.randn(1, 1, 20, 16)]
    tensors[damaged][0, 0, -1, 3] = torch.nan
    assert fast(*tensors).isnan().any()


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 2, 3, 16), (1, 2, 9, 16), (1, 2, 9, 16)], {}),
        ([(2, 2, 3, 16), (2, 1, 9, 16), (2, 1, 9, 16)], {}),
        ([(2, 2, 3, 16), (2, 2, 9, 16), (2, 2, 9, 16)], {"is_causal": True}),
        ([(2, 2, 1, 16), (2, 2, 9, 16), (2, 2, 9, 16)], {"attn_mask": torch.arange(9)[None] < 4}),
        ([(2, 3, 16), (2, 9, 16), (2, 9, 16)], {}),
        ([(2, 2, 3, 24), (2, 2, 9, 24), (2, 2, 9, 16)], {}),
    ],
)
def test_what_the_kernel_cannot_do_is_left_to_torch(shapes, options):
    tensors = list(map(torch.randn, shapes))
    torch.testing.assert_close(fast(*tensors, **options), scaled_dot_product_attention(*tensors, **options))


def test_gradients_still_flow():
    query, key = torch.randn(1, 1, 2, 16, requires_grad=True), torch.randn(1, 1, 2, 16)
    assert fast(query, key, key).grad_fn is not None


@pytest.mark.parametrize("key_heads", [1, 2, 6])
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("mask_shape", [None, (4, 1, 1, 9), (4, 6, 1, 9), (1, 9), "causal"])
def test_sharing_keys_changes_no_result(key_heads, tokens, mask_shape):
    torch.manual_seed(0)
    tensors = torch.randn(4, 6, tokens, 8), torch.randn(4, key_heads, 9, 8), torch.randn(4, key_heads, 9, 5)
    options = {"scale": 0.3, "enable_gqa": True, "is_causal": mask_shape == "causal"}
    if isinstance(mask_shape, tuple):
        options["attn_mask"] = torch.randn(mask_shape)
    with FastAttention():
        found = scaled_dot_product_attention(*tensors, **options)
    torch.testing.assert_close(found, scaled_dot_product_attention(*tensors, **options))
