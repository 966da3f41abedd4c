"""Lightning refuses to clip for an optimizer that unscales for itself (Lightning-AI/pytorch-lightning#21435)."""

from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.nn.utils import get_total_norm

import phi
from tests.integration.training import (
    DEVICE,
    SETTINGS,
    assert_close,
    regression_batches,
    small_network,
    snapshot,
    torch_optimizer,
)
from tests.optim_support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")  # advice on workers and loggers

BATCHES = regression_batches(6)


class Regression(lightning.LightningModule):
    def __init__(self, make_optimizer):
        super().__init__()
        self.network, self.make_optimizer = small_network(), make_optimizer
        self.losses, self.norms_before_clipping = [], []

    def loss(self, inputs, targets):
        return torch.nn.functional.mse_loss(self.network(inputs), targets)

    def training_step(self, batch):
        loss = self.loss(*batch)
        self.losses.append(loss.item())
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.norms_before_clipping.append(get_total_norm([param.grad for param in self.parameters()]).item())

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters(), **SETTINGS)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def fit(make_optimizer, precision="16-mixed", checkpoint=None, **limits):
    # As a plugin, since on a CPU Lightning would swap "16-mixed" for bfloat16, which has no GradScaler.
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024) if precision == "16-mixed" else None
    trainer = lightning.Trainer(
        accelerator=DEVICE,
        devices=1,
        plugins=MixedPrecision(precision, DEVICE, scaler),
        gradient_clip_val=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **limits,
    )
    trainer.fit(Regression(make_optimizer), torch.utils.data.DataLoader(BATCHES, batch_size=None), ckpt_path=checkpoint)
    return trainer


def outcome(trainer):
    return snapshot(trainer.lightning_module, trainer.optimizers[0])


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("16-mixed", 2e-3), ("bf16-mixed", 2e-2)])
def test_mixed_precision_with_clipping_trains_as_torch_does(precision, tolerance, fused):
    """The tolerance allows for a weight that autocast rounds the other way."""
    trainer = fit(partial(phi.optim.AdamW, fused=fused), precision, max_epochs=4)
    losses = trainer.lightning_module.losses
    assert sum(losses[-len(BATCHES) :]) < 0.75 * sum(losses[: len(BATCHES)])
    assert_close(outcome(trainer), outcome(fit(torch_optimizer(), precision, max_epochs=4)), tolerance)


@pytest.mark.parametrize("fused", [None, True])
def test_grads_are_unscaled_once_and_then_clipped(fused):
    """Adam's update hardly depends on the scale of the grads, but its first moment does."""
    unscaled = Regression(None)
    true_norm = get_total_norm(torch.autograd.grad(unscaled.loss(*BATCHES[0]), list(unscaled.parameters()))).item()
    assert true_norm > 1.5

    trainer = fit(partial(phi.optim.AdamW, fused=fused), max_steps=1)
    assert trainer.lightning_module.norms_before_clipping == [pytest.approx(true_norm, rel=1e-2)]
    (optimizer,) = trainer.optimizers
    moment_norm = get_total_norm([state["exp_avg"] for state in optimizer.state.values()]).item()
    assert moment_norm == pytest.approx(1 - optimizer.defaults["betas"][0], rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"moment_dtype": torch.bfloat16}], ids=str)
def test_a_resumed_run_equals_an_unbroken_one(options, tmp_path):
    make_optimizer, checkpoint = partial(phi.optim.AdamW, **options), tmp_path / "halfway.ckpt"
    fit(make_optimizer, max_epochs=2).save_checkpoint(checkpoint)
    resumed = fit(make_optimizer, checkpoint=checkpoint, max_epochs=4)
    assert len(resumed.lightning_module.losses) == 2 * len(BATCHES)
    assert_same(outcome(resumed), outcome(fit(make_optimizer, max_epochs=4)))


class Clipping(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.norms = torch.nn.Parameter(torch.ones(2)), []

    def on_train_start(self):
        self.optimizers().max_grad_norm = 1
        self.optimizers().skip_nonfinite = True

    def training_step(self, batch):
        return self.weight @ batch

    def on_train_batch_end(self, *_):
        self.norms.append(self.optimizers().grad_norm.item())

    def configure_optimizers(self):
        return phi.optim.AdamW(self.parameters(), lr=0.1, weight_decay=0)


def test_the_wrapper_sets_and_reads_the_optimizers_attributes():
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer, module = lightning.Trainer(accelerator=DEVICE, devices=1, max_epochs=1, **quiet), Clipping()
    trainer.fit(module, torch.utils.data.DataLoader(torch.tensor([[3.0, 4.0], [torch.inf, 0]]), batch_size=None))
    assert module.norms == [5, torch.inf]
    assert trainer.optimizers[0].state[module.weight]["exp_avg"].tolist() == pytest.approx([0.06, 0.08])
