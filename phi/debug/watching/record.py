"""What a trace keeps of one of torch's copies, and what it advises."""

import re
from dataclasses import dataclass

from phi.core.meta import TensorMeta
from phi.debug.text import short_path
from phi.debug.watching import moves
from phi.debug.watching.owners import SHARDING
from phi.debug.watching.sites import ENGINE, Site

_ADVICE = {
    moves.LAYOUT: "pass the view itself if what follows takes any strides, or make it in this order to begin with",
    moves.CAST: "make it in the dtype that is needed, or cast within a @phi.elementwise or @phi.rowwise function",
    moves.TRANSFER: "make it where it is used; or copy it once, or from pinned memory with non_blocking=True",
    moves.CAT: "keep the parts apart, or have each written into its slice of one tensor",
    moves.CLONE: "use the tensor itself, unless one of the two is written later",
    moves.EXPAND: "pass the expanded view itself to an op that broadcasts",
    moves.ZEROS: "take all the parts with one split or unbind, whose gradient is one cat",
    moves.PAD: "leave the padding to the next op, or make the tensor with room for it",
}
_ADVICE_BY_OP = {
    "accumulate_grad": "give the param the memory order in which its gradient arrives",
    "reshape": "keep the dimensions that are merged next to each other in memory, or leave them unmerged",
    **dict.fromkeys(("flip", "roll", "rot90"), "move the elements once, outside the step; torch has no view for this"),
    "pow(1)": "write x * x in place of x.pow(2)",
    "autocast": "keep it in autocast's dtype; autocast casts it again for each op that reads it",
}
_FOR_WEIGHTS = "keep the params in half precision, and step them with master_weights=True of an optimizer in phi.optim"


@dataclass(frozen=True)
class TorchCopy:
    op: str  # such as "contiguous" or "reshape"; torch's own functions call these too
    caller: str
    source: TensorMeta  # of several, the largest
    target: TensorMeta
    node: str | None  # of the backward pass, if it was made in one
    thread: str
    start_ns: int
    end_ns: int
    forward_caller: str | None = None  # the line that made that node, if the trace saw it
    kind: str = moves.LAYOUT
    site: Site | None = None  # only a trace of all copies has these three
    within: str | None = None  # the op whose kernel made it
    is_of_a_param: bool = False  # or of a param's gradient

    @property
    def nbytes(self) -> int:
        """The bytes that it writes."""
        return self.target.nbytes

    @property
    def module(self) -> str | None:
        """The path of the module that it is charged to."""
        return self.site.module or None if self.site else None

    @property
    def reason(self) -> str:
        where = f", within {self.within}" if self.within else ""
        where += f", in {self.node}" if self.node else ""
        where += f" of {short_path(self.forward_caller)}" if self.forward_caller not in (None, self.caller) else ""
        return self._change + where

    @property
    def _change(self) -> str:
        source, target, op = self.source, self.target, self.op
        if self.kind == moves.LAYOUT and source.dims == target.dims and source.strides != target.strides:
            return f"it has strides {source.strides}, and {op} gives {target.strides}"
        return {
            moves.CAST: f"it becomes {target.dtype}",
            moves.TRANSFER: f"it moves from {source.place} to {target.place}",
            moves.CAT: f"it is joined with others into {target.dims}",
            moves.EXPAND: f"it has strides {source.strides}, and {op} writes out each element of {target.dims}",
            moves.ZEROS: f"{op} fills {target.dims} with zeros, for the gradient of a part of it",
            moves.PAD: f"it is padded to {target.dims}",
        }.get(self.kind, "it is copied")

    @property
    def remedy(self) -> str:
        """What phi would run in its place. Labels and indices are still copied then."""
        return self.site.remedy if self.site and self.source.dtype.is_floating else ""

    @property
    def advice(self) -> str:
        return self.remedy or self._for_its_place() or self._for_its_op() or _ADVICE[self.kind]

    def _for_its_place(self) -> str:
        site, source = self.site or ENGINE, self.source
        if site.module == SHARDING.path:
            return "shard in fewer groups or reshard less often; it fills or empties a buffer for communication"
        if self.site == ENGINE and self.kind == moves.CLONE:
            return "pass gradient_as_bucket_view=True, if it is DistributedDataParallel that copies the grads back"
        is_of_heads = len(source.dims) == 5 and re.search("att|kv", site.like + site.function, re.IGNORECASE)
        if self.kind == moves.EXPAND and is_of_heads and not source.strides[2]:
            return "pass keys and values unexpanded to scaled_dot_product_attention, with enable_gqa=True"
        if self.kind == moves.CAT and "cache_utils.py:" in site.line:  # of transformers
            return "pass use_cache=False in training, or generate with a static cache"
        if self.kind == moves.TRANSFER and self.target.place == "cpu":
            return "keep it on the GPU, and read it less often: the host waits for all that is queued"
        if (
            self.kind == moves.CAST
            and self.is_of_a_param
            and {source.dtype.itemsize, self.target.dtype.itemsize} == {2, 4}
        ):
            is_narrowed = (source.dtype.itemsize == 4) != (self.node == "ToCopyBackward0")
            return _FOR_WEIGHTS * is_narrowed
        return ""

    def _for_its_op(self) -> str:
        kind, node = self.kind, self.node or ""
        if self.op in _ADVICE_BY_OP and (self.op != "accumulate_grad" or kind == moves.LAYOUT):
            return _ADVICE_BY_OP[self.op]
        if kind == moves.CAST and self.within:
            return f"give {self.within} its operands in the dtype in which it computes"
        if kind == moves.CLONE and self.within:
            return f"use another op than {self.within}, such as its form in place"
        if kind == moves.ZEROS and not node.startswith(("Slice", "Select", "Split", "Unbind")):
            return "pick from a smaller tensor: the gradient is as large as what is picked from"
        if node.startswith(("Split", "Unbind")):
            return "compute the parts apart; if they must be split, this is the cheapest gradient"
        if node[-1:].isdigit() and kind in (moves.CAST, moves.CLONE):
            return "remove or replace the forward line's op, whose gradient needs it"
        return ""
