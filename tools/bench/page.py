"""The tables of docs/performance.md and the README's chart, from the runs in docs/benchmarks."""

import re
from pathlib import Path

from tools.bench.chart import chart
from tools.bench.results import Results
from tools.bench.tables import COPY, Row, against_peers, side_by_side

DOCS = Path(__file__).parents[2] / "docs"
_BLOCK = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_STEP, _PEAK = "A training step: ", "Its peak memory: "
_PEERS = {"share of a copy": COPY, "torch": "torch(?!.compile)", "torch.compile": "torch.compile"}
_ANY_TORCH = {"torch's fastest form": "`?torch(?!ao)"}

_LAYERS = {
    "RMS norm, widths 128 to 16,384": Row("Layers: RMS"),
    "layer norm, widths 768 to 16,384": Row("Layers: layer"),
    "`add_rms_norm`": Row("Layers: `add"),
    "`dropout_add_layer_norm`": Row("Layers: `dropout"),
    "softmax": Row("Layers: softmax"),
    "RoPE": Row("Layers: RoPE"),
    "SwiGLU and GeGLU": Row("Layers: (Swi|Ge)GLU"),
    "cross-entropy": Row("Layers: cross"),
    "`linear_cross_entropy`": Row("A head and"),
    "`dropout(gelu(x + bias))`": Row("Dropout, forward and backward: ", "phi.nn$"),
    "a user's norm, under `@phi.rowwise`": Row("Layers: RMS", "a user"),
}
_OPS = {
    "a user's op, under `@phi.elementwise`": Row("`@phi.elementwise`"),
    "`x + y`": Row("Views .*: `x . d`"),
    "`x + y.T`, and NCHW + NHWC": Row(r"Views .*: (`x . d\.T|NCHW)"),
    "`contiguous(x.T)`": Row("Views .*: `contiguous"),
    "the gradients of a broadcast product": Row("Views .*: `multiply_grad"),
    "`adamw_` and `radam_` on one tensor": Row("`(adamw|radam)_`, [0-9]"),
}
_OPTIMIZERS = {
    "`AdamW` and `Adam`": Row("A step of `AdamW?` on"),
    "`SGD`": Row("A step of `SGD`"),
    "the rest of torch's family": Row("A step of `(RAdam|Adagrad|RMSprop|Adadelta|Adamax|NAdam)` on"),
    "`Lion`, and a user's rule": Row("A step of (`Lion|a user)"),
    "`Muon`": Row("Other steps: `Muon"),
    "`SparseAdam`": Row("Other steps: `Sparse"),
    "`AdamW` on GPT-2 and ResNet-50": Row("A step of `AdamW`: (GPT|ResNet)"),
    "the same with clipping": Row("A step of `AdamW` with clipping: (GPT|ResNet)"),
}
_MORE_OPTIMIZERS = {
    "`Lamb`": Row("A step of `Lamb`"),
    "`AdamW` on 448 to 10,000 small tensors": Row("A step of (`AdamW`: 448|many)"),
    "`AdamW` in 62 and 1,000 groups": Row("`AdamW` with a rate for each"),
}
_SMALL_STATE = {
    "a step of `AdamW` with 8-bit moments": Row("Small state", "phi$"),
    "the same, with offloaded state": Row("Offloaded state"),
    "a training step with offloaded state": Row("A step with offloaded"),
    "the same, with float32 parameters": Row("The same with float32"),
}
_SMALL_CALLS = {
    "`add` on 1,024 elements": Row("Host time of one `add`"),
    "`adamw_` on up to 65,536 elements": Row("Host time of one `adamw_`"),
    "`multiply`, forward and backward": Row("Host time of each op"),
    "RMS norm of 32 x 1,024, forward and backward": Row("Host time of a small RMS"),
    "`sum` of 2^16 to 2^24 elements": Row("Mid sizes: wall.*`sum`"),
}
_ON_A_CPU = {
    "`AdamW` with 8-bit moments, against float32": Row("`AdamW` with small"),
    "norms, softmax and cross-entropy, 2^24 elements": Row("Layers, forward"),
    "the same, 2^20 elements": Row("Layers at a mid"),
    "`dropout(gelu(x + bias))`": Row("Dropout, .*: forward and backward"),
    "a user's op, under `@phi.elementwise`": Row("`@phi.elementwise`"),
    "`x + y.T`, 2^24 elements": Row(r"Views .*: `x \+ d\.T"),
    "`x + y`, 2^16 to 2^24 elements": Row(r"Mid sizes: `x \+ d`"),
}
_TRACED = {
    "time of the whole step": Row("A step's parts: .*the whole", "in the profiler"),
    "time of each kind of kernel": Row("A step's parts: .*: (matrix|atten|other|copies)", "in the profiler"),
    "time that the GPU waits": Row("A step's parts: .*GPU waiting", "in the profiler"),
    "bytes copied": Row("A step's copies", "in the profiler"),
}


def _blocks(gpu: Results, cpu: Results) -> dict[str, str]:
    libraries = {"share of a copy": COPY, "flashoptim": "flashoptim", "torchao": "torchao"}
    optimizers = {"share of a copy": COPY} | _ANY_TORCH
    machines = (f"- {kind}: {run.machine}, with {run.software}." for kind, run in (("GPU", gpu), ("CPU", cpu)))
    return {
        "steps": side_by_side(gpu, "model, batch x tokens", _STEP, "A captured", _PEAK),
        "first step": side_by_side(gpu, "first step", "A first step"),
        "layers": against_peers(gpu, "forward and backward", _PEERS | {"Liger": "Liger"}, _LAYERS),
        "head": side_by_side(gpu, "tokens x features x classes", "A head and", "Their extra memory"),
        "ops": against_peers(gpu, "op", _PEERS, _OPS),
        "optimizers": against_peers(gpu, "a step of", optimizers, _OPTIMIZERS | _MORE_OPTIMIZERS),
        "small state": against_peers(gpu, "", libraries, _SMALL_STATE),
        "large model": side_by_side(gpu, "model, batch x tokens", "A step of a large", "The peak of a large"),
        "small calls": against_peers(gpu, "call", {"torch": "`?torch", "Liger": "Liger"}, _SMALL_CALLS),
        "cpu steps": side_by_side(cpu, "model, batch x tokens", _STEP, _PEAK),
        "cpu": against_peers(cpu, "work", _ANY_TORCH, _OPTIMIZERS | _ON_A_CPU),
        "trace cost": side_by_side(gpu, "a step of", "A traced step"),
        "trace accuracy": against_peers(gpu, "", {"trace / profiler": "in the trace"}, _TRACED).replace("**", ""),
        "machines": "\n".join(machines),
    }


def generated_files() -> dict[Path, str]:
    gpu, cpu = (Results.model_validate_json((DOCS / f"benchmarks/{x}.json").read_bytes()) for x in ("gpu", "cpu"))
    blocks, page = _blocks(gpu, cpu), DOCS / "performance.md"
    filled = _BLOCK.sub(lambda found: f"{found[1]}\n{blocks[found[2]]}\n\n{found[3]}", page.read_text(encoding="utf-8"))
    return {page: filled, DOCS / "speed.svg": chart(gpu)}
