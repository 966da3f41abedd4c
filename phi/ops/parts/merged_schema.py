"""The argument types and checks that the merged optimizer ops share."""

from collections.abc import Container
from typing import Annotated

from pydantic import Field

from phi.core.dtype import FLOAT_TYPES, DataType
from phi.core.errors import InvalidArgumentError, item_name
from phi.core.meta import TensorMeta
from phi.core.support.distinct import distinct_members
from phi.kernels.define.inference import check_dims_like, check_dtype
from phi.ops.parts.optimizer_schema import check_one_element, check_real
from phi.registry.define.schema import Runtime

Tensors = list[TensorMeta]
Norm = Annotated[TensorMeta, Field(ge=0)]
GradScale = Annotated[TensorMeta, Field(gt=0, allow_inf_nan=False)]
Decay = Annotated[Runtime[float], Field(allow_inf_nan=False)]  # a schedule may run past 0
Seeds = tuple[Annotated[int, Field(ge=0, lt=2**63)], ...] | None

STEP_TYPES = DataType.FLOAT32, DataType.FLOAT64, DataType.INT32, DataType.INT64


def check_scalars(**scalars: TensorMeta | None) -> None:
    check_one_element(**scalars)
    for name, meta in scalars.items():
        if meta is not None:
            check_real(name, meta)


def check_skip(skip_update: TensorMeta | None) -> None:
    check_one_element(skip_update=skip_update)
    check_dtype("skip_update", skip_update, DataType.BOOL, *STEP_TYPES)


def check_lists(optional: dict[str, Tensors | None], seeds: Seeds, per_tensor: Container[str] = ()) -> None:
    lists = {name: metas for name, metas in optional.items() if metas is not None}
    params = lists["param"]
    if seeds is not None and len(seeds) != len(params):
        raise InvalidArgumentError(f"seeds has {len(seeds)} items, but param has {len(params)}")
    for name, metas in lists.items():
        if len(metas) != len(params):
            raise InvalidArgumentError(f"{name} has {len(metas)} tensors, but param has {len(params)}")
    for index, *_ in distinct_members(*lists.values()):
        param = params[index]
        for name, metas in lists.items():
            label, meta = item_name(name, index), metas[index]
            if name == "step" or name in per_tensor:
                check_one_element(**{label: meta})
                check_dtype(label, meta, *(STEP_TYPES if name == "step" else STEP_TYPES[:2]))
            else:
                check_dims_like(label, meta, item_name("param", index), param)
                check_dtype(label, meta, *((param.dtype.compute_type,) if name == "master_param" else FLOAT_TYPES))
