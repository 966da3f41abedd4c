"""The speed that phi sets out to reach, and how a run compares."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from tools.bench.results import Results


class Ratio(NamedTuple):
    """phi's speed against a peer's. Each field is a pattern: for a race's full name, and for contestants' names."""

    race: str
    peer: str
    ours: str = "phi"

    def speeds(self, results: Results) -> Iterator[float]:
        for race in results.races:
            if re.match(self.race, f"{race.table}: {race.title}" if race.table else race.title):
                peers = [each for each in race.timings if re.match(self.peer, each.name)]
                ours = [each for each in race.timings if re.match(self.ours, each.name)]
                yield from (peer.median / each.median for peer in peers for each in ours)


class Target(NamedTuple):
    work: str
    kind: Literal["speed", "share", "time", "memory", "match"]  # as a multiple of the peer's, or a share of it
    bound: float
    ratio: Ratio

    @property
    def wanted(self) -> str:
        if self.kind == "match":
            return f"within {self.bound:.0%}"
        number = f"{self.bound:.0%}" if self.kind == "share" else f"{self.bound:g}x"
        return {"speed": number, "share": f"{number} of a copy"}.get(self.kind, f"at most {number} the {self.kind}")

    def measured(self, results: Results) -> str:
        """The range over its races; bold if the worst falls short, and empty if none ran."""
        is_a_cost = self.kind in ("time", "memory", "match")
        figures = [1 / speed if is_a_cost else speed for speed in self.ratio.speeds(results)]
        if not figures:
            return ""
        low, high = min(figures), max(figures)
        text = " to ".join(dict.fromkeys(f"{x:.1%}" if self.kind == "share" else f"{x:.2f}x" for x in (low, high)))
        worst = max(high - 1, 1 - low) if self.kind == "match" else high
        return text if (worst <= self.bound if is_a_cost else low >= self.bound) else f"**{text}**"


STEP, CLIPPED, RADAM = "A step of `AdamW`: ", "A step of `AdamW` with clipping: ", "A step of `RAdam`: "
_COPY, _FUSED, _EAGER, _COMPILED = "plain copy", "torch .?fused", "torch eager", "torch.compile"
_VIEWS, _BOTH_WAYS = "Views .*: ", "Dropout, forward and backward: "
_CPU_ADAMW, _CPU_LAYERS = "`adamw_`: ", "Layers, .*: "
_RMS, _OTHER_NORMS = "Layers: RMS.* (128|1,024|4,096)$", "Layers: .* norm.* (768|2,560|3,584|5,120|16,384)$"
_RULES, _GROUPS = "A step of (?!`Lamb).* on (Qwen|GPT)", "`AdamW` with a rate for each group: "
_TORCHS_RULES = "A step of `(RAdam|Adagrad|RMSprop|Adadelta|Adamax|NAdam)` on"
_PEERS, _SMALL = "torch|Liger", "Small state: "
TRAINING, _PEAK, _LONG = "A training step: ", "Its peak memory: ", ".*, 4 x 2,048$"
_LLAMA, _QWEN = (f"{TRAINING}{model}{_LONG}" for model in ("Llama", "Qwen"))
_PARTS, _BOTH_TELL = "A step's parts: .*: ", ("in the profiler", "in the trace")
_A_TRACE = (
    Target(
        "the copied bytes that a trace reports, against the profiler", "match", 0.05, Ratio("A step's cop", *_BOTH_TELL)
    ),
    Target("the time of the whole step", "match", 0.1, Ratio(_PARTS + "the whole", *_BOTH_TELL)),
    Target("that of each kind of kernel", "match", 0.1, Ratio(_PARTS + "(matrix|atten|other|copies)", *_BOTH_TELL)),
)

ON_GPU = (
    Target("a step of Llama-1B at 4 x 2,048, against eager", "speed", 1.5, Ratio(_LLAMA, _EAGER)),
    Target("against Liger", "speed", 1.15, Ratio(_LLAMA, "Liger")),
    Target("against compiled", "speed", 1.05, Ratio(_LLAMA, _COMPILED)),
    Target("a step of Qwen3-0.6B at 4 x 2,048, against eager", "speed", 2.3, Ratio(_QWEN, _EAGER)),
    Target("against Liger", "speed", 2, Ratio(_QWEN, "Liger")),
    Target("against compiled", "speed", 1.05, Ratio(_QWEN, _COMPILED)),
    Target("their peaks, against compiled", "memory", 1, Ratio(_PEAK + _LONG, _COMPILED)),
    Target("against Liger", "memory", 1.1, Ratio(_PEAK + _LONG, "Liger")),
    Target("outside products and attention, against both", "time", 0.75, Ratio("The rest" + _LONG, "torch.c|Liger")),
    Target("both models at 1 x 512, against eager", "speed", 1.3, Ratio(TRAINING + ".*1 x 512", _EAGER)),
    Target("in a CUDA graph, against compiled in one", "speed", 1, Ratio("A captured", _COMPILED)),
    Target("`patch`, and a first step, against compiled's", "time", 1, Ratio("Starting", _COMPILED)),
    Target("`linear_cross_entropy`, against compiled", "time", 1.03, Ratio("A head and", _COMPILED)),
    Target("`adamw_` and `radam_`, 2^27 elements", "share", 0.96, Ratio("`(adamw|radam)_`, [0-9]", _COPY)),
    Target("`AdamW`, GPT-2, against fused", "speed", 1.4, Ratio(STEP + "GPT", _FUSED)),
    Target("its kernels", "share", 0.94, Ratio("GPU time of `AdamW` on GPT-2, float32$", _COPY)),
    Target("`AdamW`, ResNet-50", "speed", 3, Ratio(STEP + "ResNet", _FUSED)),
    Target("`AdamW`, 448 tensors", "speed", 4, Ratio(STEP + "448", _FUSED)),
    Target("with clipping, GPT-2", "speed", 2.3, Ratio(CLIPPED + "GPT", "torch")),
    Target("with clipping, the others", "speed", 4, Ratio(CLIPPED + "(ResNet|448)", "torch")),
    Target("`RAdam`, GPT-2, against foreach", "speed", 4, Ratio(RADAM + "GPT", "torch")),
    Target("`RAdam`, the others", "speed", 8, Ratio(RADAM + "(ResNet|448)", "torch")),
    Target("each elementwise rule and a user's, Qwen3-0.6B", "share", 0.92, Ratio(_RULES, _COPY)),
    Target("the same, against fused", "speed", 1.3, Ratio(_RULES, _FUSED)),
    Target("against foreach, where torch has no fused form", "speed", 3, Ratio(_TORCHS_RULES, "torch")),
    Target("`Lion` and a user's rule, against foreach ops", "speed", 3, Ratio("A step of (`Lion|a user)", "torch")),
    Target("`Lamb`", "share", 0.85, Ratio("A step of `Lamb`", _COPY)),
    Target("62 groups, against one", "time", 1.05, Ratio(_GROUPS + "62", "one group")),
    Target("1,000 groups, against fused", "speed", 1, Ratio(_GROUPS + "1,000", _FUSED)),
    Target("`Muon`", "speed", 3, Ratio("Other steps: `Muon", "torch")),
    Target("`SparseAdam`", "speed", 3, Ratio("Other steps: `Sparse", "torch")),
    Target("small state, against 2.15 and 3.15 bytes", "memory", 1, Ratio("State for each", "allowed")),
    Target("its kernels", "share", 0.92, Ratio(_SMALL, _COPY, "phi's")),
    Target("its step, from an idle GPU", "share", 0.92, Ratio(_SMALL, _COPY, "phi$")),
    Target("against flashoptim", "speed", 4, Ratio(_SMALL, "flashoptim", "phi$")),
    Target("against `AdamW` in bfloat16", "speed", 1, Ratio(_SMALL, "`AdamW", "phi$")),
    Target("`in_backward`, against 5.2 bytes, a bucket and a grad", "memory", 1, Ratio("The peak of par", "allowed")),
    Target("a whole step in it, against `step()`", "time", 1.05, Ratio("A step with small", "`step")),
    Target("offloaded 8-bit state, against the link", "share", 0.75, Ratio("Offloaded state: 8", "plain")),
    Target("float32 state", "share", 0.65, Ratio("Offloaded state: float", "plain")),
    Target("a whole step with it, against torchao", "speed", 1, Ratio("A step with offloaded", "torchao")),
    Target("Llama-8B, against 48 GiB", "memory", 1, Ratio("The peak of a large", "allowed")),
    Target("`x + d.T`, `contiguous(d.T)`, `x + row`", "share", 0.9, Ratio(_VIEWS + r"`(.*d\.T|x . row)", _COPY)),
    Target("NCHW + NHWC", "share", 0.85, Ratio(_VIEWS + "NCHW", _COPY)),
    Target("`x + d`, against eager", "speed", 0.98, Ratio(_VIEWS + "`x . d`", _EAGER)),
    Target("`multiply_grad`", "share", 0.78, Ratio(_VIEWS + "`multiply_grad", _COPY)),
    Target("the same, against compiled", "speed", 1, Ratio(_VIEWS + "`multiply_grad", _COMPILED)),
    Target("dropout forward, bfloat16, against eager", "speed", 3, Ratio("Dropout, forward, .*bfloat16", _EAGER)),
    Target("the same, against compiled", "speed", 2.5, Ratio("Dropout, forward, .*bfloat16", _COMPILED)),
    Target("dropout forward, float32", "share", 0.92, Ratio("Dropout, forward, .*float32", _COPY)),
    Target("forward and backward, against eager", "speed", 2, Ratio(_BOTH_WAYS, _EAGER, "phi.nn$")),
    Target("the same, against compiled", "speed", 1, Ratio(_BOTH_WAYS, _COMPILED, "phi.nn$")),
    Target("dropout at other widths, against eager", "speed", 1.5, Ratio("Dropout at other widths", _EAGER)),
    Target("`@phi.elementwise`, dense", "share", 0.93, Ratio(r"`@phi.elementwise`(?!.*\.T)", _COPY)),
    Target("the same, transposed", "share", 0.85, Ratio(r"`@phi.elementwise`.*\.T", _COPY)),
    Target("host time of a small `add`", "time", 1.6, Ratio("Host time of one `add`", "`torch")),
    Target("host time of a small `adamw_`", "time", 1.25, Ratio("Host time of one `adamw_`", "torch")),
    Target("a small call in a trace", "time", 3, Ratio("Host time of one traced", "no trace", "in a trace")),
    Target("an op under autograd, against a bare `Function`", "time", 1.2, Ratio("Host time of each op", "a bare")),
    Target("a new row count, against a warm call", "time", 4, Ratio("Host time of `add` on a new", "warm")),
    Target("5,000 shapes in turn", "time", 1.5, Ratio("Host time of `add` on 5", "warm")),
    Target("a compiled MLP, against plain torch compiled", "time", 1.03, Ratio("A compiled MLP", _COMPILED)),
    Target("RMS norm at widths 128, 1,024 and 4,096", "share", 0.94, Ratio(_RMS, _COPY)),
    Target("the same, against every peer", "speed", 1, Ratio(_RMS, _PEERS)),
    Target("a user's norm, against the built-in", "time", 1.03, Ratio(_RMS, "phi", "a user")),
    Target("layer norm", "share", 0.92, Ratio("Layers: layer norm.* 4,096$", _COPY)),
    Target("`add_rms_norm`", "share", 0.92, Ratio("Layers: `add", _COPY)),
    Target("`dropout_add_layer_norm`", "share", 0.85, Ratio("Layers: `dropout", _COPY)),
    Target("softmax", "share", 0.96, Ratio("Layers: softmax", _COPY)),
    Target("RoPE", "share", 0.96, Ratio("Layers: RoPE", _COPY)),
    Target("SwiGLU and GeGLU", "share", 0.96, Ratio("Layers: (Swi|Ge)GLU", _COPY)),
    Target("cross-entropy", "share", 0.85, Ratio("Layers: cross", _COPY)),
    Target("both norms at widths from 768 to 16,384", "share", 0.88, Ratio(_OTHER_NORMS, _COPY)),
    Target("the same, against every peer", "speed", 1, Ratio(_OTHER_NORMS, _PEERS)),
    Target("host time of a small RMS norm, against torch's", "time", 2, Ratio("Host time of a small RMS", _EAGER)),
    Target("the same, against Liger's", "time", 0.5, Ratio("Host time of a small RMS", "Liger")),
    *_A_TRACE,
    Target("the time that the GPU waits", "match", 0.1, Ratio(_PARTS + "GPU waiting", *_BOTH_TELL)),
    Target("a traced step of a large batch", "time", 3, Ratio("A traced step: (?!.*1 x 512)", "no trace", "(in )?a ")),
    Target("at 1 x 512", "time", 3, Ratio("A traced step: .*1 x 512", "no trace", "(in )?a ")),
)
ON_CPU = (
    Target("a step of SmolLM2-135M at 1 x 1,024, against eager", "speed", 1, Ratio(TRAINING, _EAGER)),
    Target("its peak", "memory", 1, Ratio(_PEAK, _EAGER)),
    Target("`adamw_`, 2^25 float32, against fused", "speed", 1, Ratio(_CPU_ADAMW + "2.25, float32", _FUSED)),
    Target("the same in bfloat16", "speed", 1.3, Ratio(_CPU_ADAMW + "2.25, all bfloat16", _FUSED)),
    Target("2^16 and 2^20 float32", "speed", 1.15, Ratio(_CPU_ADAMW + "2.(16|20), float32, [0-9]", _FUSED)),
    Target("denormal moments, against normal ones", "time", 1.1, Ratio("`adamw_` on idle.*phi", "normal", "denormal")),
    Target("`radam_`, against foreach", "speed", 5, Ratio("`radam_`: ", "torch")),
    Target("`AdamW`, both models, against fused", "speed", 1, Ratio(STEP, _FUSED)),
    Target("the same, against torch's default", "speed", 4, Ratio(STEP, "torch's default")),
    Target("each rule on GPT-2, against each of torch's forms", "speed", 1, Ratio(_RULES, "torch")),
    Target("`Muon` and `SparseAdam`", "speed", 1, Ratio("Other steps", "torch")),
    Target("small state, against fused in float32", "speed", 1, Ratio("`AdamW` with small", _FUSED)),
    Target("`x + d.T`, against eager", "speed", 2, Ratio(_VIEWS + r"`x \+ d\.T", _EAGER)),
    Target("`multiply_grad`", "speed", 1.5, Ratio(_VIEWS + "`multiply_grad", _EAGER)),
    Target("`x + d`", "speed", 0.95, Ratio(_VIEWS + r"`x \+ d`", _EAGER)),
    Target("dropout, forward and backward", "speed", 3, Ratio("Dropout, .*: forward and backward", _EAGER)),
    Target("norms and cross-entropy, against eager", "speed", 1.3, Ratio(_CPU_LAYERS + "(RMS|layer|cross)", _EAGER)),
    Target("softmax", "speed", 1, Ratio(_CPU_LAYERS + "softmax", _EAGER)),
    Target("a small call in a trace", "time", 3, Ratio("Host time of one traced", "no trace", "in a trace")),
    *_A_TRACE,
    Target("a traced step", "time", 3, Ratio("A traced step", "no trace", "(in )?a ")),
)
