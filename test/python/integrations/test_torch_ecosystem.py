"""The linear layers under other libraries: tensor parallelism, FSDP2 and peft."""

import copy
import datetime

import pytest

import gemmc as g

torch = pytest.importorskip("torch")

from gemmc.nn import Linear, QuantizedLinear  # noqa: E402


def exact(*shape):
    """Values that quantise exactly in blocks of any shape, as each is 0 or the largest."""
    return torch.randint(-1, 2, shape) * 448.0 / 1024


def twins(k, n):
    ours, plain = Linear(k, n), torch.nn.Linear(k, n)
    with torch.no_grad():
        for parameter in plain.parameters():
            parameter.copy_(exact(*parameter.shape))
    ours.load_state_dict(plain.state_dict())
    return ours, plain


def step(layer, x):
    """The result, and the gradients of the input and the parameters, each as a whole."""
    x = x.clone().requires_grad_()
    y = layer(x)
    torch.manual_seed(1)
    y.backward(exact(*y.shape))
    gradients = [parameter.grad for parameter in layer.parameters()]
    return y, x.grad, *(each.full_tensor() for each in gradients)


def shard_on_two_ranks(rank, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    torch.distributed.init_process_group(
        "gloo", store.as_uri(), datetime.timedelta(minutes=5), world_size=2, rank=rank
    )
    line = init_device_mesh("cpu", (2,))
    grid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))

    def parallel(style, mesh=line):
        return lambda layer: parallelize_module(layer, mesh, style)

    def by_sequence(layer):
        return distribute_module(
            layer,
            line,
            input_fn=lambda _, inputs, mesh: DTensor.from_local(*inputs, mesh, [Shard(1)]),
            output_fn=lambda _, y, mesh: y.to_local(),
        )

    def both(layer):
        return fully_shard(parallel(ColwiseParallel(), grid["tensor"])(layer), mesh=grid["data"])

    # Each is a way to shard, the layer's K and N, and the width of a rank's input.
    for shard, k, n, width in [
        (parallel(ColwiseParallel()), 128, 256, 128),
        (parallel(ColwiseParallel(output_layouts=Replicate())), 128, 255, 128),
        (parallel(RowwiseParallel()), 256, 128, 128),
        (parallel(RowwiseParallel(output_layouts=Shard(1))), 256, 128, 128),
        (by_sequence, 128, 128, 128),
        (lambda layer: fully_shard(layer, mesh=line), 128, 128, 128),
        (both, 128, 256, 128),
    ]:
        torch.manual_seed(0)
        ours, plain = map(shard, twins(k, n))
        # Only column parallelism has the same input on each rank.
        torch.manual_seed(rank if n == 128 else 0)
        x = exact(2, 8, width)
        with g.emulate(sms=2):
            torch.testing.assert_close(step(ours, x), step(plain, x), rtol=1e-3, atol=1e-3)

    torch.manual_seed(0)
    ours, x = parallel(RowwiseParallel())(twins(256, 128)[0]), exact(2, 8, 128)
    with g.emulate(sms=2):
        traced = torch.compile(ours, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(traced(x), ours(x))
        with pytest.raises(g.ArgumentError, match="the input must be a DTensor"):
            ours.forward(exact(2, 256))
        with pytest.raises(g.ArgumentError, match="cannot be quantised"):
            ours.quantized()
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_sharded_layers_train_as_torchs_do(tmp_path):
    torch.multiprocessing.spawn(shard_on_two_ranks, (tmp_path / "store",), nprocs=2)


def test_peft_trains_an_adapter_round_a_quantized_layer():
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    with g.emulate(sms=2):
        ours, plain = twins(128, 128)
        frozen = ours.quantized()
        config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        ours, plain = (
            peft.get_peft_model(torch.nn.Sequential(layer), copy.copy(config))
            for layer in (frozen, plain)
        )
        adapter = peft.get_peft_model_state_dict(plain)
        peft.set_peft_model_state_dict(ours, adapter)
        x, gradient = exact(4, 128).requires_grad_(), exact(4, 128)

        def train(model):
            y, trained = model(x), [each for each in model.parameters() if each.requires_grad]
            return y, *torch.autograd.grad(y, [x, *trained], gradient)

        assert len(train(ours)) == 4
        torch.testing.assert_close(train(ours), train(plain), rtol=1e-3, atol=1e-3)
    assert isinstance(frozen, QuantizedLinear) and frozen.weight.dtype == torch.float8_e4m3fn
    with pytest.raises((RuntimeError, NotImplementedError), match="Float8"):
        ours.merge_and_unload()
