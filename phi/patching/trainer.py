"""`phi.patch_trainer`. It changes one instance, so it serves every subclass of `Trainer` and imports none."""

import inspect
import math
from functools import partial
from typing import Any

import torch

from phi import optim
from phi.core.errors import InvalidArgumentError, UnsupportedError, naming
from phi.optim.base import MergedOptimizer
from phi.patching.trainer_internals import replace_trainers_clipping

_WITH_ADAMS_SETTINGS = optim.Adam, optim.AdamW, optim.Adamax, optim.Lamb, optim.NAdam, optim.RAdam


def patch_trainer(trainer: Any, optimizer: type[MergedOptimizer] | None = None, **options: Any) -> None:
    """Make a Hugging Face `Trainer` step and clip with one of phi's optimizers. The default is `AdamW`.

    It does not change the model. Call `phi.patch` on the model before you create the trainer.

    - The learning rate, weight decay, `max_grad_norm`, and Adam's betas and epsilon come from the `TrainingArguments`.
    - `options` are passed on to the optimizer.
    - With `Muon`, the embeddings, the head and all vectors are updated by AdamW.
    - If the trainer was given one of phi's optimizers, that optimizer keeps its settings and takes over the clipping.
    """
    with naming("patch_trainer"):
        if not all(hasattr(trainer, name) for name in ("accelerator", "args", "get_optimizer_cls_and_kwargs")):
            raise InvalidArgumentError(f"trainer is {trainer!r:.100}; expected an instance of transformers.Trainer")
        if trainer.is_deepspeed_enabled:
            raise UnsupportedError("DeepSpeed clips and steps by itself. Use phi.patch(model) alone")
        if trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None:
            kind = _checked_kind(optimizer, options, trainer.args)
            trainer.get_optimizer_cls_and_kwargs = partial(_class_and_arguments, kind, options)
        elif optimizer is not None or options:
            raise InvalidArgumentError("the trainer already has an optimizer. Give it one here or there, but not both")
        else:
            _check_given(trainer)
    if replace_trainers_clipping(trainer, partial(_ask_the_step_to_clip, trainer)):
        trainer.log = partial(_log, trainer, trainer.log)


def _is_phis(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, MergedOptimizer)


def _checked_kind(kind: Any, options: dict[str, Any], args: Any) -> Any:
    if kind is None and (name := getattr(args.optim, "value", args.optim)) not in ("adamw_torch", "adamw_torch_fused"):
        raise InvalidArgumentError(
            f"the TrainingArguments ask for optim={name!r}. Name the optimizer that takes its place, "
            "as in patch_trainer(trainer, phi.optim.AdamW)"
        )
    kind = optim.AdamW if kind is None else kind
    if not _is_phis(kind):
        raise InvalidArgumentError(
            f"optimizer is {kind!r:.100}; expected a class from phi.optim, such as phi.optim.AdamW, or from "
            "@phi.optimizer. An instance goes to the Trainer, as optimizers=(optimizer, None)"
        )
    for option, argument in {"lr": "learning_rate", "weight_decay": None, "max_grad_norm": None}.items():
        if option in options:
            raise InvalidArgumentError(f"give {argument or option} to the TrainingArguments, and no {option} here")
    signature = inspect.signature(kind)
    try:
        bound = signature.bind(None, lr=args.learning_rate, **options)
    except TypeError as error:
        raise InvalidArgumentError(f"{kind.__name__}() {error}") from None
    try:  # a group takes any key, whether the optimizer reads it or not
        signature.bind(*bound.args, **bound.kwargs, **({"weight_decay": 0} if args.weight_decay else {}))
    except TypeError:
        raise InvalidArgumentError(f"weight_decay is {args.weight_decay}, but {kind.__name__} has none") from None
    return kind


def _check_given(trainer: Any) -> None:
    if trainer.optimizer is None:
        kind, settings = trainer.optimizer_cls_and_kwargs
        limit = settings.get("max_grad_norm")
    else:
        given = _unwrapped(trainer.optimizer)
        kind, limit = type(given), getattr(given, "max_grad_norm", None)
    if not _is_phis(kind):
        raise InvalidArgumentError(
            f"the trainer already has the optimizer {getattr(kind, '__name__', kind)}, which is not phi's. Give it "
            "none, and call patch_trainer before train()"
        )
    if limit not in (None, _limit(trainer.args)):
        raise InvalidArgumentError(
            f"the optimizer has max_grad_norm={limit}, but the TrainingArguments have {trainer.args.max_grad_norm}. "
            "Give it to the TrainingArguments alone"
        )


def _class_and_arguments(kind: Any, options: dict[str, Any], args: Any, model: Any) -> tuple[Any, dict[str, Any]]:
    """The arguments are read late, since a search for hyperparameters changes them."""
    adams = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if issubclass(kind, optim.Muon):  # with this scale, one rate serves both groups
        settings = {"params": _muons_groups(model, args.weight_decay, adams), "adjust_lr_fn": "match_rms_adamw"}
        return kind, {"lr": args.learning_rate, **settings, **options}
    return kind, {"lr": args.learning_rate, **(adams if issubclass(kind, _WITH_ADAMS_SETTINGS) else {}), **options}


def _muons_groups(model: Any, weight_decay: float, adams: dict[str, Any]) -> list[dict[str, Any]]:
    ends = [each for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    ends += [model.get_output_embeddings()] if hasattr(model, "get_output_embeddings") else []
    at_the_ends = {param for each in ends if each is not None for param in each.parameters()}
    trained = [param for param in model.parameters() if param.requires_grad]
    hidden = {param for param in trained if param.ndim > 1 and param not in at_the_ends}
    return [
        {"params": [x for x in trained if x in hidden], "weight_decay": weight_decay},
        {"params": [x for x in trained if x not in hidden], "use_muon": False, "weight_decay": 0.0, **adams},
    ]


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate wraps it, once for each `train()` in some versions."""
    while not isinstance(optimizer, MergedOptimizer) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _limit(args: Any) -> float:
    """`Trainer` logs the norm even if it does not clip."""
    return float(args.max_grad_norm) if (args.max_grad_norm or 0) > 0 else math.inf


def _ask_the_step_to_clip(trainer: Any) -> None:
    optimizer = _unwrapped(trainer.optimizer)
    if not isinstance(optimizer, MergedOptimizer):
        raise UnsupportedError(
            f"patch_trainer: this trainer has made its own optimizer, {type(optimizer).__name__}, which cannot clip. "
            "Make one of phi's there, or leave out patch_trainer"
        )
    optimizer.max_grad_norm = _limit(trainer.args)
    if optimizer.norm_group is None and not trainer.is_fsdp_enabled:
        optimizer.norm_group = False  # DDP's ranks hold copies


def _log(trainer: Any, log: Any, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
    """Only a step that is logged waits for its norm."""
    if "loss" in logs and trainer.accelerator.optimizer_step_was_skipped:
        logs["grad_norm"] = math.inf
    elif "loss" in logs and (norm := getattr(_unwrapped(trainer.optimizer), "grad_norm", None)) is not None:
        logs["grad_norm"] = norm.item()
    log(logs, *arguments, **options)
