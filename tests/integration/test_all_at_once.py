"""The patch, LoRA, checkpointing, small state, FSDP2, the compiler and a resume, all in one training run."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel

import phi
from tests.integration.families import VOCABULARY, tiny
from tests.integration.training import snapshot
from tests.optim_support import assert_same
from tests.small_support import CODED, SMALL, distance

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SETTINGS = {"lr": 2e-3, "eps": 1e-4, "weight_decay": 0.1}  # a smaller eps would blow up gradients that cancel
STEPS, HALFWAY, ROWS, TOKENS = 4, 2, 4, 130  # enough for a CPU to take the loss in chunks


@dataclass(frozen=True)
class Setup:
    options: dict = field(default_factory=dict)  # phi's, for AdamW
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    lora: bool = False
    tied: bool = False
    checkpointing: bool = False
    compiler: str | None = None
    in_backward: bool = False
    micro_batches: int = 1


def new_model(setup):
    model = tiny("qwen3", tie_word_embeddings=setup.tied, use_cache=False).to(setup.dtype)
    if setup.lora:  # of a rank at which some adapters are large enough for codes
        config = peft.LoraConfig(r=64, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    return model.to(setup.device)


def trained_params(model):
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def tokens_of(step, device):
    return torch.randint(VOCABULARY // 8, (ROWS, TOKENS), generator=torch.Generator().manual_seed(step)).to(device)


def plain_run(setup):
    """With nothing of phi's, in float32 and one process. Gives the losses, and the params before and after."""
    model, losses = new_model(setup).float(), []
    params = trained_params(model)
    first = {name: param.detach().to("cpu", copy=True) for name, param in params.items()}
    optimizer = torch.optim.AdamW(params.values(), **SETTINGS)
    for ids in (tokens_of(step, setup.device) for step in range(STEPS)):
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        torch.nn.utils.clip_grad_norm_(params.values(), setup.options.get("max_grad_norm", torch.inf))
        optimizer.step(), optimizer.zero_grad()
        losses.append(loss.item())
    return losses, first, snapshot(model, optimizer)


class Run:
    def __init__(self, setup):
        self.setup, self.model = setup, new_model(setup)
        phi.patch(self.model)
        if setup.checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        layers = self.model.get_decoder().layers
        for layer in layers if setup.compiler else ():
            layer.compile(backend=setup.compiler, fullgraph=True)
        if dist.is_initialized():
            mesh = dist.init_device_mesh(setup.device, (dist.get_world_size(),))
            for module in (*layers, self.model):
                fully_shard(module, mesh=mesh)
        self.optimizer = phi.optim.AdamW(trained_params(self.model).values(), **SETTINGS, **setup.options)

    def step(self, number):
        """Gives this rank's loss."""
        setup, loss = self.setup, 0
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        for at, ids in enumerate(tokens_of(number, setup.device).chunk(ranks)[rank].chunk(setup.micro_batches), 1):
            part = self.model(input_ids=ids, labels=ids).loss / setup.micro_batches
            with self.optimizer.in_backward() if setup.in_backward and at == setup.micro_batches else nullcontext():
                part.backward()
            loss += part.item()
        if not setup.in_backward:
            self.optimizer.step(), self.optimizer.zero_grad()
        return loss

    def snapshot(self):
        if dist.is_initialized() and dist.get_world_size() > 1:
            return snapshot(self.model, self.optimizer)
        held = {}  # NCCL cannot gather offloaded state
        for name, param in self.model.named_parameters():
            held |= {name: param} | {f"{name}/{key}": x for key, x in self.optimizer.state.get(param, {}).items()}
        return {name: getattr(x, "to_local", x.detach)().detach().cpu() for name, x in held.items()}

    def checkpoint(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))


# transformers notes its outputs in a global, which would keep a checkpointed layer from being compiled.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def unbroken_and_resumed(setup, folder):
    """Asserts that they are the same, and gives the losses, the ops that ran, and all params and state."""
    torch.compiler.reset()
    run = Run(setup)
    losses = [run.step(number) for number in range(HALFWAY)]
    dcp.save(run.checkpoint(), checkpoint_id=folder)
    with phi.trace() as trace:
        losses += [run.step(number) for number in range(HALFWAY, STEPS)]

    resumed = Run(setup)
    dcp.load(loaded := resumed.checkpoint(), checkpoint_id=folder)
    given = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
    set_state_dict(resumed.model, resumed.optimizer, **given)
    assert [resumed.step(number) for number in range(HALFWAY, STEPS)] == losses[HALFWAY:]
    assert_same(resumed.snapshot(), last := run.snapshot())
    if setup.options.get("offload") and setup.device == "cuda":
        moments = (x for state in resumed.optimizer.state.values() for x in state.values() if x.ndim)
        assert all(getattr(x, "to_local", x.detach)().is_cpu for x in moments)
    return losses, Counter(event.op for event in trace.events), last


def assert_trains_as_torch(setup, results):
    """`results` has those of each rank."""
    tolerance = 0.02 if setup.dtype is torch.float32 else 0.07  # 8 bits cost about 1% of the move, and bfloat16 3%
    (_, ops, last), (losses, first, expected) = results[0], plain_run(setup)
    assert torch.tensor([each[0] for each in results]).mean(0).tolist() == pytest.approx(losses, rel=tolerance / 10)
    assert losses[-1] < losses[0] - 0.2
    assert any(key.endswith("_codes") for key in last) == (setup.options.get("moment_dtype") is torch.int8)
    assert ops["linear_cross_entropy"] + ops["cross_entropy"] == (STEPS - HALFWAY) * setup.micro_batches
    assert ops["swiglu"] == (1 + setup.checkpointing) * ops["swiglu_grad"]
    assert bool(ops["swiglu"]) != bool(setup.compiler)
    moves = [torch.cat([(each[name] - start).flatten() for name, start in first.items()]) for each in (last, expected)]
    assert distance(*moves) < tolerance


EVERYTHING = Setup(CODED | {"max_grad_norm": 0.5}, lora=True, checkpointing=True, compiler="aot_eager")
LEAST_MEMORY = Setup(SMALL, dtype=torch.bfloat16, tied=True, checkpointing=True, in_backward=True, micro_batches=2)
SETUPS = {
    "everything": EVERYTHING,
    "float32 adapters on bfloat16": replace(EVERYTHING, dtype=torch.bfloat16, compiler=None),
    "full fine-tuning in the least memory": LEAST_MEMORY,
}


@pytest.mark.parametrize("name", SETUPS)
def test_on_two_ranks(on_two_ranks, name, tmp_path):
    assert_trains_as_torch(SETUPS[name], on_two_ranks(unbroken_and_resumed, SETUPS[name], tmp_path))


@pytest.mark.cuda
@pytest.mark.parametrize("name", SETUPS)
def test_on_a_gpu_with_offloaded_state(name, tmp_path):
    setup = SETUPS[name]
    setup = replace(
        setup, options=setup.options | {"offload": True}, device="cuda", compiler=setup.compiler and "inductor"
    )
    dist.init_process_group("nccl", init_method=(tmp_path / "rendezvous").as_uri(), rank=0, world_size=1)
    try:
        with sdpa_kernel(SDPBackend.MATH):  # the others' gradients differ from run to run
            result = unbroken_and_resumed(setup, tmp_path / "checkpoint")
    finally:
        dist.destroy_process_group()
    assert_trains_as_torch(setup, [result])
