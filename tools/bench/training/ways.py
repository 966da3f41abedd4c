"""The models, and each contestant's way to take a step: forward, backward, clipping and AdamW."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch.nn import functional
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import phi
from tools.bench.ops.layers import LIGER
from tools.bench.ops.strided import COMPILED, EAGER
from tools.bench.optim.small_state import state_bytes
from tools.bench.settings import Settings

Tensor = torch.Tensor
PHI = "phi"
_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_SIZES_OF_HEADS = "num_key_value_heads", "head_dim"
MODELS = {
    "Llama-1B": ("llama", 128_256, 2048, 8192, 16, 32, 8, 64),
    "Llama-8B": ("llama", 128_256, 4096, 14_336, 32, 32, 8, 128),
    "Qwen3-0.6B": ("qwen3", 151_936, 1024, 3072, 28, 16, 8, 128),
    "SmolLM2-135M": ("llama", 49_152, 576, 1536, 30, 9, 3, 64),
    "a tiny model": ("llama", 512, 64, 128, 2, 4, 2, 16),
}


class Job(NamedTuple):
    model: str
    batch: int
    tokens: int
    lora: bool = False
    in_a_graph: bool = False
    has_mask_logic: bool = True  # that of transformers, which waits for the GPU at the start of each step
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        traits = ["LoRA"] * self.lora + ["in a CUDA graph"] * self.in_a_graph
        traits += ["no wait"] * (not self.has_mask_logic) + ["float32"] * (self.dtype is torch.float32)
        return ", ".join((self.model, f"{self.batch} x {self.tokens:,}", *traits))


TINY = Job("a tiny model", 2, 16)


def is_small(settings: Settings) -> bool:
    return settings.elements < 1 << 20


def build(job: Job, device: torch.device) -> Any:
    family, *sizes = MODELS[job.model]
    named = dict(zip((*_SIZES, *_SIZES_OF_HEADS), sizes, strict=True))
    is_tied = job.model != "Llama-8B"
    config = transformers.AutoConfig.for_model(str(family), **named, tie_word_embeddings=is_tied, use_cache=False)
    # During a capture transformers builds a mask for "sdpa", which slows attention. For another name it builds none.
    transformers.AttentionInterface.register("causal_sdpa", sdpa_attention_forward)
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config,
            dtype=job.dtype,
            attn_implementation="sdpa" if job.has_mask_logic and not job.in_a_graph else "causal_sdpa",
        )
    if job.lora:
        peft = importlib.import_module("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).get_base_model()
    return model.train()


def _head_and_loss(norm: torch.nn.Module, hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    logits = functional.linear(norm(hidden), weight).float()
    return functional.cross_entropy(logits.flatten(0, 1), functional.pad(ids[:, 1:], (0, 1), value=-100).flatten())


class Way:
    def __init__(self, name: str, job: Job, model: Any) -> None:
        self._model, self._params = model, [each for each in model.parameters() if each.requires_grad]
        self._ids = torch.randint(model.config.vocab_size, (job.batch, job.tokens), device=model.device)
        self._loss: Callable[[], Tensor] = lambda: model(input_ids=self._ids, labels=self._ids).loss
        self._scope: Callable[[], AbstractContextManager[object]] = nullcontext
        self._clips = name != PHI
        options: dict[str, Any] = {"lr": 1e-5, "capturable": job.in_a_graph}
        adamw = partial(torch.optim.AdamW, fused=True) if self._clips else partial(phi.optim.AdamW, max_grad_norm=1.0)
        self._optimizer = adamw(self._params, **options)
        set_ups: dict[str, Callable[[], object]] = {EAGER: lambda: None, PHI: partial(phi.patch, model)}
        {**set_ups, COMPILED: self._compile, LIGER: self._use_liger}[name]()

    def step(self) -> Tensor:
        with self._scope():
            loss = self._loss()
            loss.backward()
        if self._clips:
            torch.nn.utils.clip_grad_norm_(self._params, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def captured(self) -> Callable[[], object]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self.step()
        with torch.cuda.graph(graph, stream=stream):
            self.step()
        return graph.replay

    @property
    def resident_bytes(self) -> int:
        """Between steps."""
        return sum(each.nbytes for each in self._model.parameters()) + state_bytes(self._optimizer)

    def _compile(self) -> None:
        """Each layer; and the last norm, the head and the loss as one."""
        body, loss = self._model.model, torch.compile(_head_and_loss, dynamic=False)
        for layer in body.layers:
            layer.compile(dynamic=False)
        norm, body.norm = body.norm, torch.nn.Identity()
        self._loss = lambda: loss(norm, body(self._ids).last_hidden_state, self._model.lm_head.weight, self._ids)

    def _use_liger(self) -> None:
        """It also changes the model's file, which the other contestants must find as it was."""
        names = vars(sys.modules[type(self._model).__module__])
        liger, before = importlib.import_module("liger_kernel.transformers"), dict(names)
        getattr(liger, f"apply_liger_kernel_to_{self._model.config.model_type}")(model=self._model)
        changed = {name: value for name, value in names.items() if value is not before.get(name)}
        names.update(before)
        self._scope = lambda: mock.patch.dict(names, changed)
