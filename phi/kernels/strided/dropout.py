"""`fused_dropout_act_bias` and its gradient."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from phi.core.dtype import FLOAT_TYPES, DataType
from phi.functor import Functor
from phi.kernels.functor_call import Preparer, View, prepare_call
from phi.kernels.philox import Draws
from phi.kernels.strided.family import meta_of, register_family, restated
from phi.kernels.strided.seeds import prepare_seeder
from phi.ops import dropout, dropout_math
from phi.registry.prepared import Binding, Launch, Slot


def _over_columns(binding: Binding) -> Binding:
    src, bias = meta_of(binding, "src"), binding.inputs["bias"]
    dtype = binding.lead.dtype if src.dtype.is_floating else dropout.float_type(src, bias and bias.meta)
    return restated(binding, src.dims, dtype, dict.fromkeys(("bias", "dequant_out_scale", "dbias"), src.dims[-1:]))


def _prepare(op: str, functor: Functor, prepare: Preparer, view: View | None, given: Binding) -> Launch:
    """Every rate, seed and scale reaches the loop at run time, so that none of them costs a compile."""
    attributes, rate_at = given.attributes, given.numbers["dropout_prob"]
    upscales, is_test = attributes["is_upscale_in_train"], attributes["is_test"]
    quantising = _quantising_numbers(**attributes)
    fixed = tuple(quantising.values())
    binding = replace(
        given,
        outputs={name: slot for name, slot in given.outputs.items() if name != "seed_offset_out"},
        numbers={name: position for position, name in enumerate(("threshold", "factor", *quantising))},
    )
    seeder = None
    if not is_test and given.inputs.get("mask") is None:
        seeder, binding = prepare_seeder(op, given, prepare), binding.shifted(1)
        draws = Draws(meta_of(given, "src").dims, DataType.UINT16, given.lead.place)
        binding = replace(binding, inputs={**binding.inputs, "draws": Slot(0, draws)})
    prepare_loop = partial(prepare_call, prepare=prepare, view=view, binding=binding)
    loop, zeros = prepare_loop(functor), cache(partial(prepare_loop, dropout_math.all_dropped))

    def launch(tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
        if seeder is not None:
            pair = seeder(tensors, numbers)
            tensors, addresses = (pair, *tensors), (pair.data_ptr(), *addresses)
        rate = numbers[rate_at]
        if rate >= dropout_math.DROPS_ALL_FROM and not is_test:
            zeros()(tensors, addresses, (0, 0, *fixed))
        else:
            loop(tensors, addresses, dropout_math.threshold_and_factor(rate, upscales, is_test) + fixed)

    return launch


def _quantising_numbers(
    quant_next_in_scale: float | None = None, quant_min_bound: float = 0, quant_max_bound: float = 0, **_: Any
) -> dict[str, float]:
    if quant_next_in_scale is None:
        return {}
    factor = quant_max_bound * quant_next_in_scale
    return {"quant_factor": factor, "quant_lowest": quant_min_bound, "quant_highest": quant_max_bound}


for _op, _functor, _dtypes in (
    (dropout.FORWARD, dropout_math.forward, (*FLOAT_TYPES, DataType.INT32)),
    (dropout.GRADIENT, dropout_math.gradient, FLOAT_TYPES),
):
    register_family(_op, _functor, _dtypes, _over_columns, wrapper=partial(_prepare, _op))
