"The Triton kernel. Triton reads its mode at import, so each test runs this file in a subprocess."

import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
from torch.testing import assert_close

from wvit.nn import Architecture, Gaussian, set_kernel, wasserstein_attention
from wvit.train.compilation import optimize_blocks


def compute_output_and_gradients(attention, inputs):
    "`inputs` holds the queries, the keys, the values and optionally a bias."
    inputs = [t.clone().requires_grad_() for t in inputs]
    output = attention(
        *(Gaussian.from_raw(*pair) for pair in inputs[:3]), bias=inputs[3] if inputs[3:] else None
    )
    return (
        output.mean,
        output.var,
        *torch.autograd.grad(output.mean.sin().sum() + output.var.cos().sum(), inputs),
    )


def check_results():
    from wvit.nn.kernel import fused_attention

    device = "cpu" if os.environ["TRITON_INTERPRET"] == "1" else "cuda"
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # or the patch projection rounds more than the kernel does
    for query_count, key_count, width, has_bias in [
        (1, 1, 1, False),
        (16, 16, 32, True),
        (65, 65, 16, True),
        (5, 70, 24, True),
        (67, 3, 80, False),
        (130, 130, 64, False),
    ]:
        inputs = [
            torch.randn(2, 2, n, 2, width, device=device).transpose(2, 3)
            for n in (query_count, key_count, key_count)
        ]
        inputs += [torch.randn(2, query_count, key_count, device=device)] * has_bias
        expected_tensors = compute_output_and_gradients(wasserstein_attention, [t.double() for t in inputs])
        for actual, expected in zip(
            compute_output_and_gradients(fused_attention, inputs), expected_tensors, strict=True
        ):
            assert (actual - expected).norm() <= 1e-4 * expected.norm() + 1e-5, (
                query_count,
                key_count,
                width,
            )

    inputs = torch.randn(3, 2, 1, 2, 33, 16, device=device)
    # The interpreter computes with NumPy, which has no bfloat16.
    for dtype in [torch.float16, torch.bfloat16] if device == "cuda" else [torch.float16]:
        expected_tensors = compute_output_and_gradients(wasserstein_attention, inputs.to(dtype).double())
        fused = compute_output_and_gradients(fused_attention, inputs.to(dtype))
        assert_close(fused, expected_tensors, atol=0.05, rtol=0.05, check_dtype=False)
        assert all(
            t.isfinite().all()
            for t in compute_output_and_gradients(fused_attention, (100 * inputs).to(dtype))
        )

    def count_saved_elements(token_count):
        sizes, qkv = [], torch.rand(3, 2, 1, 1, token_count, 16, device=device, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: None):
            fused_attention(*(Gaussian.from_std(*pair) for pair in qkv))
        return sum(sizes)

    assert count_saved_elements(128) == 2 * count_saved_elements(64)

    architecture = Architecture(8, 4, 16, 2, 2, relative_bias=True)
    model, images = architecture.build(3).to(device), torch.rand(2, 3, 8, 8, device=device)

    for block in model.blocks:  # so that the scores depend on the tokens
        torch.nn.init.normal_(block.attn.qkv.weight, std=0.3)

    def run_with_kernel(kernel, forward):
        set_kernel(model, kernel)
        logits = forward(images)
        return logits, *torch.autograd.grad(logits.square().sum(), model.parameters())

    reference, fused = run_with_kernel("reference", model), run_with_kernel("triton", model)
    assert not all(map(torch.equal, fused, reference))
    assert_close(fused, reference, atol=1e-3, rtol=1e-3)
    traced = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(run_with_kernel("triton", traced), fused, atol=1e-4, rtol=1e-4)

    layer, tokens = model.blocks[0].attn, torch.randn(2, 5, 2, 16, device=device)
    masked = layer(tokens, is_causal=True)  # the kernel takes no mask, and must not drop one
    set_kernel(model, "reference")
    assert torch.equal(masked, layer(tokens, is_causal=True))


def check_compilation():
    import triton
    from triton.backends.compiler import GPUTarget

    from wvit.nn import kernel

    for capability, dtype, name in [
        (80, torch.bfloat16, "*bf16"),
        (90, torch.bfloat16, "*bf16"),
        (80, torch.float32, "*fp32"),
    ]:
        input_type, float_type = (name, "i32", "i32", "i32"), ("*fp32", "i32", "i32", "i32")
        forward = (input_type,) * 6 + (float_type,) * 2
        for function, inputs, outputs in [
            (kernel._forward_kernel, forward, (input_type, input_type, float_type)),
            (
                kernel._backward_queries_kernel,
                (*forward, input_type, input_type, float_type, input_type, input_type),
                (input_type, input_type, float_type, float_type),
            ),
            (
                kernel._backward_keys_kernel,
                (*forward, input_type, input_type, float_type, float_type),
                (input_type,) * 4,
            ),
        ]:
            options = kernel.get_launch_options(function, 64, dtype, token_count=197) | {"HAS_BIAS": True}
            constants = {key: options.pop(key) for key in list(options) if key.isupper()}
            signature = {"inputs": inputs, "outputs": outputs, "sizes": ("i32", "i32", "i32", "fp32")}
            source = triton.compiler.ASTSource(
                function, signature | dict.fromkeys(constants, "constexpr"), constants
            )
            compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
            assert f".target sm_{capability}" in compiled.asm["ptx"]
            assert compiled.asm["cubin"]
            assert compiled.metadata.shared <= 163 * 1024  # an A100's limit


def get_version(package):
    return tuple(map(int, version(package).split(".")[:2]))


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize(
    ("check", "interpreted"),
    [("check_results", "1"), ("check_compilation", "0")]
    + [("check_results", "0")] * torch.cuda.is_available(),
)
def test_kernel_in_subprocess(check, interpreted, tmp_path):
    if interpreted == "1" and get_version("triton") < (3, 8) and get_version("numpy") >= (2, 5):
        pytest.skip("Triton's interpreter needs version 3.8 to work with NumPy 2.5")
    variables = {"TRITON_INTERPRET": interpreted, "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, __file__, check], env=os.environ | variables, check=True)


@pytest.mark.slow
def test_model_and_benchmarks_import_without_triton():
    code = "import sys; sys.modules['triton'] = None; import torch, wvit.bench.runner; "
    code += "wvit.create_model('wvit_micro_patch8_32')(torch.rand(2, 3, 32, 32)).sum().backward()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_wvit_kernel_variable_applies_only_during_training(monkeypatch):
    monkeypatch.setenv("WVIT_KERNEL", "reference")
    model = Architecture(8, 4, 16, 2, 2).build(3)
    with optimize_blocks(model):
        assert [block.attn.kernel for block in model.blocks] == ["reference"] * 2
    assert [block.attn.kernel for block in model.blocks] == ["auto"] * 2

    monkeypatch.setenv("WVIT_KERNEL", "flash")
    with pytest.raises(ValueError, match=r"WVIT_KERNEL 'flash'.*triton"), optimize_blocks(model):
        pass
    with pytest.raises(ValueError, match=r"kernel 'flash'.*triton"):
        set_kernel(model, "flash")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
