"""What a trace keeps of one of torch's copies, and what it advises."""

from dataclasses import dataclass

from phi.core.meta import TensorMeta
from phi.debug.text import short_path
from phi.debug.watching import moves
from phi.debug.watching.sites import Site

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
    "pow(1)": "write x * x in place of x.pow(2)",
    "autocast": "keep it in autocast's dtype; autocast casts it again for each op that reads it",
}
_FOR_WEIGHTS = "keep the params in half precision, and step them with master_weights=True of an optimizer in phi.optim"
_FOR_GROUPED_HEADS = "pass keys and values unexpanded to scaled_dot_product_attention, with enable_gqa=True"
_FOR_THE_HOST = "keep it on the GPU, and read it less often: the host waits for all that is queued"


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
        if self.remedy:
            return self.remedy
        if self.kind == moves.CAST and self.is_of_a_param:
            return _FOR_WEIGHTS
        if self.kind == moves.EXPAND and self.source.strides[2:3] == (0,) and len(self.source.dims) == 5:
            return _FOR_GROUPED_HEADS
        if self.kind == moves.TRANSFER and self.target.place == "cpu":
            return _FOR_THE_HOST
        if self.kind == moves.CAST and self.within:
            return f"give {self.within} its operands in the dtype in which it computes"
        if self.kind in (moves.CAST, moves.CAT) and self.node in ("ToCopyBackward0", "SplitBackward0"):
            return "remove the forward line's own op, of which this is the gradient"
        by_op = _ADVICE_BY_OP.get(self.op) if self.op != "accumulate_grad" or self.kind == moves.LAYOUT else None
        return by_op or _ADVICE[self.kind]
