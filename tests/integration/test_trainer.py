"""Hugging Face's `Trainer`, on a tiny GPT-2 with random weights."""

import math
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import phi
from tests.integration.training import DEVICE, assert_close, snapshot, torch_optimizer
from tests.optim_support import assert_same

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

STEPS, HALFWAY = 8, 4
# The keys' biases have grads of pure rounding noise, which the default eps would turn into steps.
SETTINGS = {"lr": 1e-2, "eps": 1e-4}


def as_instance(make_optimizer, model):
    return {"optimizers": (make_optimizer(model.parameters(), **SETTINGS), None)}


def as_class(make_optimizer, model):
    return {"optimizer_cls_and_kwargs": (make_optimizer.func, make_optimizer.keywords | SETTINGS)}


def tiny_model(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"vocab_size": 31, "n_positions": 12, "n_embd": 16, "n_layer": 2, "n_head": 2}
    # Fused attention need not give the same bits twice on a GPU.
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_implementation="eager")
    return GPT2LMHeadModel(config).to(DEVICE, dtype)


def arguments_for(folder, **settings):
    return TrainingArguments(
        str(folder),
        max_steps=STEPS,
        save_steps=HALFWAY,
        warmup_steps=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        use_cpu=DEVICE == "cpu",
        dataloader_pin_memory=False,
        report_to="none",
        disable_tqdm=True,
        **{"weight_decay": 0.1} | settings,
    )


def random_dataset():
    return [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(31, (48, 12))]


def train(hand_over, make_optimizer, folder, dtype=torch.float32, checkpoint=None):
    """The final tensors, and the number of steps that this call took."""
    model, arguments = tiny_model(dtype), arguments_for(folder)
    trainer = Trainer(model, arguments, train_dataset=random_dataset(), **hand_over(make_optimizer, model))
    forward_calls = []
    model.register_forward_pre_hook(lambda *_: forward_calls.append(None))
    trainer.train(resume_from_checkpoint=checkpoint)
    assert type(trainer.optimizer.optimizer) is make_optimizer.func
    return snapshot(model, trainer.optimizer), len(forward_calls) // arguments.gradient_accumulation_steps


@pytest.mark.parametrize("hand_over", [as_instance, as_class])
def test_trains_as_torch_does(hand_over, tmp_path):
    ours, _ = train(hand_over, partial(phi.optim.AdamW), tmp_path / "phi")
    theirs, _ = train(hand_over, torch_optimizer(), tmp_path / "torch")
    assert ours["transformer.wte.weight/step"] == STEPS
    assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize("hand_over", [as_instance, as_class])
@pytest.mark.parametrize(
    ("dtype", "options", "moment_dtype"),
    [
        pytest.param(torch.float32, {}, torch.float32, id="plain"),
        pytest.param(torch.bfloat16, {"master_weights": True}, torch.float32, id="master_weights"),
        pytest.param(torch.bfloat16, {"stochastic_rounding": True}, torch.bfloat16, id="stochastic_rounding"),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(hand_over, dtype, options, moment_dtype, tmp_path):
    run = partial(train, hand_over, partial(phi.optim.AdamW, **options), dtype=dtype)
    unbroken, _ = run(tmp_path / "unbroken")
    resumed, steps = run(tmp_path / "resumed", checkpoint=str(tmp_path / "unbroken" / f"checkpoint-{HALFWAY}"))
    assert steps == STEPS - HALFWAY
    assert resumed["transformer.wte.weight/exp_avg"].dtype is moment_dtype
    assert_same(resumed, unbroken)


RATE, BETAS, EPS, LIMIT = 2e-2, (0.8, 0.95), 1e-4, 0.7
ARGUMENTS = {
    "learning_rate": RATE,
    "adam_beta1": BETAS[0],
    "adam_beta2": BETAS[1],
    "adam_epsilon": EPS,
    "max_grad_norm": LIMIT,
    "logging_steps": 1,
    "optim": "adamw_torch",
}
OVERFLOWING_STEP = 3


def patched(*optimizer, kind=Trainer, **options):
    def make(*arguments, **settings):
        phi.patch_trainer(trainer := kind(*arguments, **settings), *optimizer, **options)
        return trainer

    return make


def trainer_of(kind, folder, hand_over=lambda model: {}, **settings):
    model, arguments = tiny_model(), arguments_for(folder, **ARGUMENTS | settings)
    dataset = random_dataset()
    return kind(model, arguments, train_dataset=dataset, eval_dataset=dataset[:4], **hand_over(model))


def trained(trainer, checkpoint=None):
    """The final tensors, and the logged norms and rates by step."""
    trainer.train(resume_from_checkpoint=checkpoint)
    logs = [each for each in trainer.state.log_history if "grad_norm" in each]
    norms, rates = ({each["step"]: each[key] for each in logs} for key in ("grad_norm", "learning_rate"))
    return snapshot(trainer.model, trainer.optimizer), norms, rates


def assert_same_run(ours, theirs):
    assert_close(ours[0], theirs[0], 1e-4)
    assert ours[1] == pytest.approx(theirs[1], rel=1e-4)
    assert ours[2] == theirs[2]


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_grad_norm": 0}, {"logging_steps": 3, "eval_strategy": "steps"}, {"logging_strategy": "epoch"}],
    ids=str,
)
def test_a_patched_trainer_trains_and_logs_as_a_stock_trainer(settings, tmp_path):
    theirs = trained(trainer_of(Trainer, tmp_path / "torch", **settings))
    ours = trained(trainer := trainer_of(patched(), tmp_path / "phi", **settings))
    assert type(trainer.optimizer.optimizer) is phi.optim.AdamW
    assert_same_run(ours, theirs)
    if not settings:
        _, norms, rates = ours
        assert list(norms) == list(range(1, STEPS + 1))
        assert min(norms.values()) < LIMIT < max(norms.values())
        assert max(rates.values()) == RATE


@pytest.mark.parametrize("max_grad_norm", [LIMIT, 0])
def test_a_patched_trainer_takes_one_norm_a_step_and_none_with_torch(max_grad_norm, tmp_path):
    stock, ours = (trainer_of(x, tmp_path, max_grad_norm=max_grad_norm) for x in (Trainer, patched()))
    with ExitStack() as stack:
        for name in ("torch._foreach_norm", "torch.linalg.vector_norm", "torch.norm"):
            stack.enter_context(mock.patch(name, side_effect=AssertionError("torch's norm")))
        with phi.trace() as trace:
            ours.train()
        with pytest.raises(AssertionError, match="torch's norm"):
            stock.train()
    assert [event.op for event in trace.events] == ["merged_norm", "merged_adamw"] * STEPS


def with_loss_scaling(trainer):
    """As `fp16=True` sets it up, which Accelerate does only on a GPU. One step overflows."""
    accelerator = trainer.accelerator
    accelerator.scaler = torch.amp.GradScaler(DEVICE)

    def unscale_gradients():
        accelerator.scaler.unscale_(trainer.optimizer.optimizer)

    def overflow(grad):
        return grad.abs() + math.inf if trainer.state.global_step + 1 == OVERFLOWING_STEP else grad

    accelerator.unscale_gradients = unscale_gradients
    trainer.model.transformer.ln_f.bias.register_hook(overflow)
    return trainer


def test_a_patched_trainer_unscales_and_skips_as_a_stock_trainer(tmp_path):
    theirs, ours = (trained(with_loss_scaling(trainer_of(x, tmp_path))) for x in (Trainer, patched()))
    assert_same_run(ours, theirs)
    tensors, norms, _ = ours
    assert tensors["transformer.wte.weight/step"] == STEPS - 1
    assert norms.pop(OVERFLOWING_STEP) == math.inf
    assert max(norms.values()) < 10


@pytest.mark.parametrize("hand_over", [as_instance, as_class])
def test_a_patched_trainer_clips_for_an_optimizer_that_is_handed_over(hand_over, tmp_path):
    theirs = trained(trainer_of(Trainer, tmp_path, partial(hand_over, torch_optimizer())))
    ours = trained(trainer_of(patched(), tmp_path, partial(hand_over, partial(phi.optim.AdamW))))
    assert_same_run(ours, theirs)


@pytest.mark.parametrize("optimizer", [phi.optim.AdamW, phi.optim.Muon])
def test_a_patched_trainer_resumes(optimizer, tmp_path):
    unbroken = trained(trainer_of(patched(optimizer), tmp_path / "unbroken"))
    with phi.trace() as trace:
        checkpoint = str(tmp_path / "unbroken" / f"checkpoint-{HALFWAY}")
        resumed = trained(trainer_of(patched(optimizer), tmp_path / "resumed"), checkpoint)
    assert [event.op for event in trace.events].count("merged_norm") == STEPS - HALFWAY
    assert_same(resumed[0], unbroken[0])
    assert resumed[1:] == unbroken[1:]


class MuonAndAdamW(torch.optim.Optimizer):
    """torch's two, which share their groups with this one, so that a scheduler reaches both."""

    def __init__(self, model):
        hidden = {param for name, param in model.named_parameters() if ".h." in name and param.ndim == 2}
        matrices, rest = ([x for x in model.parameters() if (x in hidden) is wanted] for wanted in (True, False))
        self.parts = [
            torch.optim.Muon(matrices, RATE, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
            torch_optimizer()(rest, RATE, BETAS, EPS, weight_decay=0),
        ]
        super().__init__([part.param_groups[0] for part in self.parts], {})

    def step(self, closure=None):
        for part, group in zip(self.parts, self.param_groups, strict=True):
            part.param_groups = [group]
            part.step()


def test_muon_trains_as_torchs_muon_and_adamw(tmp_path):
    stock = trainer_of(Trainer, tmp_path, lambda model: {"optimizers": (MuonAndAdamW(model), None)})
    params, their_norms, their_rates = trained(stock)
    tensors, norms, rates = trained(trainer_of(patched(phi.optim.Muon), tmp_path))
    assert {f"transformer.{name}.weight/exp_avg" for name in ("wte", "wpe", "ln_f")} < tensors.keys()
    assert sum(name.endswith("/momentum_buffer") for name in tensors) == 8
    assert_close({name: tensors[name] for name in params}, params, 3e-2)  # the iteration rounds to bfloat16
    assert norms == pytest.approx(their_norms, rel=1e-2)
    assert rates == their_rates


def test_options_and_a_users_optimizer_reach_the_step(tmp_path):
    @phi.optimizer(replace=True)
    def Rolling(param, grad, velocity, *, lr, momentum=0.0):
        velocity = momentum * velocity + grad
        return {"param": param - lr * velocity, "velocity": velocity}

    sgd = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": RATE, "momentum": 0.5})}
    theirs = trained(trainer_of(Trainer, tmp_path, lambda model: sgd, weight_decay=0))
    tensors, norms, rates = trained(trainer_of(patched(Rolling, momentum=0.5), tmp_path, weight_decay=0))
    tensors = {name: tensors[name.replace("momentum_buffer", "velocity")] for name in theirs[0]}
    assert_same_run((tensors, norms, rates), theirs)
    with pytest.raises(phi.InvalidArgumentError, match="weight_decay is 0.1, but Rolling has none"):
        trainer_of(patched(Rolling), tmp_path)


def test_a_subclass_keeps_its_own_clipping(tmp_path):
    class ByValue(Trainer):
        def _clip_grad_norm(self, model):
            torch.nn.utils.clip_grad_value_(model.parameters(), 1e-3)

    assert_same_run(*(trained(trainer_of(kind, tmp_path)) for kind in (patched(kind=ByValue), ByValue)))


def test_a_second_patch_replaces_the_first(tmp_path):
    trainer = trainer_of(patched(phi.optim.Lion), tmp_path)
    phi.patch_trainer(trainer)
    assert_same_run(trained(trainer), trained(trainer_of(Trainer, tmp_path)))


def test_a_subclass_that_makes_torchs_optimizer_does_not_train_unclipped(tmp_path):
    class WithSGD(Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD(self.model.parameters())
            return self.optimizer

    with pytest.raises(phi.UnsupportedError, match="its own optimizer, SGD"):
        trainer_of(patched(kind=WithSGD), tmp_path).train()


@pytest.mark.parametrize(
    ("kind", "given", "settings", "message"),
    [
        (patched(), None, {"optim": "adafactor"}, "ask for optim='adafactor'"),
        (patched(torch.optim.AdamW), None, {}, "expected a class from phi.optim"),
        (patched(lr=0.1), None, {}, "give learning_rate to the TrainingArguments"),
        (patched(weight_decay=0.1), None, {}, "give weight_decay to the TrainingArguments"),
        (patched(master_weight=True), None, {}, "unexpected keyword argument 'master_weight'"),
        (patched(), torch_optimizer(), {}, "AdamW, which is not phi's"),
        (patched(), partial(phi.optim.AdamW, max_grad_norm=5), {}, "has max_grad_norm=5"),
        (patched(master_weights=True), partial(phi.optim.AdamW), {}, "but not both"),
        (patched(kind=lambda model, *_, **__: model), None, {}, "expected an instance of transformers.Trainer"),
    ],
)
def test_a_setting_that_would_be_lost_is_refused(kind, given, settings, message, tmp_path):
    for hand_over in (as_instance, as_class):
        with pytest.raises(phi.InvalidArgumentError, match=f"(?s)patch_trainer: .*{message}"):
            trainer_of(kind, tmp_path, partial(hand_over, given) if given else lambda model: {}, **settings)
