"""Metas, kernels and plans as models that can be written as JSON."""

from typing import Any

from pydantic import BaseModel

from phi.core.meta import NumberMeta, TensorMeta
from phi.debug.text import Encodable
from phi.registry.define.kernel import Arg, Kernel
from phi.registry.plan.route import Plan, Transform


class TensorRecord(BaseModel):
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    place: str
    layout: str
    is_number: bool

    @classmethod
    def of(cls, meta: TensorMeta) -> "TensorRecord":
        fields: dict[str, Any] = {name: str(getattr(meta, name)) for name in ("dtype", "place", "layout")}
        return cls(dims=meta.dims, strides=meta.strides, is_number=isinstance(meta, NumberMeta), **fields)


class KernelRecord(Encodable, BaseModel):
    op: str
    name: str
    backend: str
    layout: str
    dtypes: list[str]
    priority: float
    source: str

    @classmethod
    def of(cls, kernel: Kernel) -> "KernelRecord":
        return cls.model_validate(kernel, from_attributes=True)


class CandidateRecord(BaseModel):
    kernel: KernelRecord
    reason: str | None


class TransformRecord(BaseModel):
    argument: str
    kind: str
    nbytes: int
    reason: str
    advice: str
    source: TensorRecord
    target: TensorRecord

    @classmethod
    def of(cls, copy: Transform) -> "TransformRecord":
        fields = {name: getattr(copy, name) for name in ("argument", "kind", "nbytes", "reason", "advice")}
        return cls(**fields, source=TensorRecord.of(copy.source), target=TensorRecord.of(copy.target))


class OverrideRecord(BaseModel):
    dtype: str | tuple[str, ...] | None
    backend: str | None


Tensors = dict[str, TensorRecord | list[TensorRecord] | None]


class PlanRecord(Encodable, BaseModel):
    key: dict[str, str]
    inplace: bool
    inputs: Tensors
    kernel: KernelRecord | None
    fallback: bool
    candidates: list[CandidateRecord]
    transforms: list[TransformRecord]
    input_overrides: dict[str, OverrideRecord]
    output_overrides: dict[str, OverrideRecord]
    outputs: Tensors
    aliases: dict[str, str]

    @classmethod
    def of(cls, plan: Plan) -> "PlanRecord":
        return cls(
            key=plan.key._asdict(),
            inplace=plan.inplace,
            inputs=_tensors(plan.inputs),
            kernel=None if plan.kernel is None else KernelRecord.of(plan.kernel),
            fallback=plan.fallback,
            candidates=[CandidateRecord(kernel=KernelRecord.of(each), reason=why) for each, why in plan.candidates],
            transforms=list(map(TransformRecord.of, plan.transforms)),
            input_overrides=_overrides(plan.input_overrides),
            output_overrides=_overrides(plan.output_overrides),
            outputs=_tensors(plan.outputs),
            aliases=plan.aliases,
        )


def _tensors(metas: dict[str, Any]) -> Tensors:
    return {
        name: list(map(TensorRecord.of, meta)) if isinstance(meta, list) else meta and TensorRecord.of(meta)
        for name, meta in metas.items()
    }


def _overrides(overrides: dict[str, Arg]) -> dict[str, OverrideRecord]:
    return {name: OverrideRecord(dtype=each.dtype, backend=each.backend) for name, each in overrides.items()}
