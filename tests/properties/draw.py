"""The generators that all ops share: flags, dims, layouts, values and kinds of input."""

import math
import random
import struct

import torch

from tests.properties.operands import NOT_IN_NUMPY, NUMPY_KINDS, Operand, can_be_on_host
from tests.support import EMULATED, FLOATS, HOST_ISAS, ISAS

# Around the widths of vectors, tiles and blocks.
SIZES = (
    1,
    1,
    2,
    2,
    3,
    3,
    4,
    5,
    7,
    8,
    8,
    9,
    15,
    16,
    16,
    17,
    24,
    31,
    32,
    33,
    40,
    63,
    64,
    65,
    127,
    128,
    129,
    255,
    256,
    257,
)
LONG_SIZES = (*SIZES, 64, 128, 256, 512, 520, 768, 1000, 1023, 1024, 1025, 2048, 2049, 4096)
# Element counts at which a kernel changes its loop, its threads or its tile, each with its weight. 0 is for small dims.
COUNTS = {
    "cpu": {0: 76, 1024: 5, 4096: 5, 2**14: 8, 2**16: 4, 2**18: 1.5, 600_000: 0.5},
    "cuda": {0: 40, 1024: 5, 4096: 8, 2**14: 5, 2**16: 12, 100_000: 14, 2**18: 10, 2**20: 4, 2**22: 2},
    "emulated": {0: 90, 1024: 6, 4096: 4},
}
(FULL_NAN,) = struct.unpack("d", b"\xff" * 8)  # careless rounding carries its bits over into a number


class Draw:
    """One seed's choices. Its variants share those from `form`, and so a plan, but not those from `data`."""

    def __init__(self, seed, variant, device):
        self.form, self.data = random.Random(seed), random.Random(f"{seed} {variant}")
        self._generator = torch.Generator().manual_seed(self.data.getrandbits(63))
        self._machine = "emulated" if EMULATED else device
        self.on_gpu = self._machine != "cpu"
        self.flags = self._flags()
        self.compatible = self.flags.get("use_accuracy_compatible_kernel", False)
        self.style = self.weighted({"normal": 4, "special": 3, "whole": 2, "spread": 1})
        self._layout = self.weighted({"row-major": 3, "shared": 1.5, "channels-last": 0.5, "permuted": 2, "any": 4})
        self._order_seed = self.form.random()
        self._mixes_kinds = self.chance(0.3)

    def chance(self, probability):
        return self.form.random() < probability

    def choice(self, options):
        return self.form.choice(list(options))

    def weighted(self, weights):
        return self.form.choices(list(weights), list(weights.values()))[0]

    def some(self, probability=0.5, **options):
        """A few of these attributes, to leave the rest at their defaults."""
        return {name: value for name, value in options.items() if self.chance(probability)}

    def dims(self, most=math.inf, fewest_dims=0):
        count = self.weighted({count: weight for count, weight in COUNTS[self._machine].items() if count <= most})
        while not count:
            rank = max(self.weighted({0: 1, 1: 3, 2: 5, 3: 4, 4: 3, 5: 1, 7: 0.5}), fewest_dims)
            sizes = SIZES[: {1: None, 2: None, 3: 22, 4: 16, 5: 12}.get(rank, 7)]
            dims = tuple(0 if self.chance(0.02) else self.choice(sizes) for _ in range(rank))
            if math.prod(filter(None, dims)) <= 3000:
                return dims
        dims = []
        for _ in range(self.weighted({0: 2, 1: 5, 2: 2, 3: 1.5})):
            dims.append(self.choice(size for size in LONG_SIZES if size * math.prod(dims) <= count))
        dims.append(max(math.ceil(count / math.prod(dims)) + self.choice((0, 0, 0, -1, 1, 3, 8, 16)), 1))
        self.form.shuffle(dims)
        return tuple(dims)

    def values(self, dims, dtype, style=None):
        style = style or self.style
        if dtype.is_complex:
            parts = torch.stack([self.values(dims, dtype.to_real(), style) for _ in range(2)], -1)
            return torch.view_as_complex(parts)
        if dtype == torch.bool:
            return self.uniform(dims) < self.data.choice((0.5, 0.5, 0.02, 0.98))
        if not dtype.is_floating_point:
            return self._integers(dims, dtype, style)
        if style == "whole":
            return torch.randint(-3, 4, dims, generator=self._generator).to(dtype)
        values = torch.randn(dims, dtype=torch.float64, generator=self._generator)
        if style == "normal":
            values *= self.data.choice((0.01, 1, 1, 10))
        if style == "spread":
            values *= 10 ** (self.uniform(dims) * 12 - 8)
        if style == "special":
            limits = torch.finfo(dtype)
            odd = [
                math.nan,
                FULL_NAN,
                math.inf,
                0.0,
                0.0,
                1.0,
                limits.max,
                limits.tiny,
                limits.tiny * limits.eps,
                65520.0,
            ]
            # Ties of the half types, and numbers that only look like ties in float32.
            odd += [1 + 2.0**-bits + nudge for bits in (8, 11) for nudge in (0, 2**-40)]
            values = self._sprinkled(values, [sign * each for each in odd for sign in (1, -1)])
        return values.to(dtype)

    def uniform(self, dims):
        return torch.rand(dims, dtype=torch.float64, generator=self._generator)

    def tensor(self, dims, dtype, written=False, style=None):
        expands = not written and self._layout == "any" and self.chance(0.25)
        own = tuple(min(size, 1) if expands and self.chance(0.5) else size for size in dims)
        return self.holding(self.values(own, dtype, style), written, dims)

    def holding(self, values, written=False, dims=None, on_host=0.1):
        """An operand with these values. Where kinds are mixed, `on_host` is its chance to be beside GPU tensors."""
        dtype, kinds = values.dtype, {"torch": 6}
        beside_gpu = self.on_gpu and self.chance(on_host) and (self._mixes_kinds or on_host > 0.1)
        beside_gpu = beside_gpu and can_be_on_host(dtype)
        if self._mixes_kinds:
            kinds |= {
                "dense": 2,
                "conjugated": 4 * (dtype in (torch.cfloat, torch.cdouble)),
                "negated": dtype in FLOATS,
            }
        if beside_gpu and EMULATED:
            kinds = {}
        if (beside_gpu or (self._mixes_kinds and not self.on_gpu)) and dtype not in NOT_IN_NUMPY:
            kinds |= dict(zip(NUMPY_KINDS, (3, values.ndim > 0, not written), strict=True))
        dims = tuple(values.shape) if dims is None else dims
        return Operand(values, dims, self._strides(values.shape), self.weighted(kinds), beside_gpu)

    def scalar(self, number, dtypes, written=False):
        """One element of one of these dtypes, on the host or the GPU. None among them stands for a Python number."""
        dtype = self.choice(each for each in dtypes if each or not written)
        if dtype is None:
            return number
        values = torch.full(self.choice(((), (1,), (1,), (1, 1))), number, dtype=torch.float64)
        return self.holding(values.to(dtype), written, on_host=0.4)

    def number(self, kind):
        if kind is complex:
            return complex(self.number(float), self.number(float))
        return self.values((), {float: torch.float64, int: torch.int64, bool: torch.bool}[kind]).item()

    def _flags(self):
        flags = self.some(0.1, use_stride_kernel=False, use_stride_compute_kernel=False, check_nan_inf=True)
        flags |= self.some(0.25, use_accuracy_compatible_kernel=True)
        patterns = ("*_strided_*", "*_triton" if self.on_gpu else f"*_{HOST_ISAS[0]}")
        flags |= self.some(0.12, disabled_kernels=self.choice(patterns))
        return flags | self.some(0.5 * self.on_gpu, cpu_isa=self.choice([*ISAS, "off"]))

    def _integers(self, dims, dtype, style):
        limits = torch.iinfo(dtype)
        if style == "spread":
            return torch.randint(-(2**63), 2**63 - 1, dims, generator=self._generator).to(dtype)
        values = torch.randint(max(limits.min, -50), 50, dims, generator=self._generator)
        if style == "special":
            odd = [limits.min, limits.min + 1, min(limits.max, 2**63 - 1), -1, 0, 2**24 + 1, 2**31, 2**32, 2**53 + 1]
            values = self._sprinkled(values, odd)
        return values.to(dtype)

    def _sprinkled(self, values, odd):
        """Either many or a few, so that most sums still come out finite."""
        share = self.data.choice((0.3, min(2 / max(values.numel(), 1), 0.5)))
        picks = torch.randint(len(odd), values.shape, generator=self._generator)
        return torch.where(self.uniform(values.shape) < share, torch.tensor(odd, dtype=values.dtype)[picks], values)

    def _strides(self, dims):
        fastest_first = list(reversed(range(len(dims))))
        if self._layout == "channels-last" and len(dims) > 2:
            fastest_first.insert(0, fastest_first.pop(-2))
        elif self._layout == "shared":
            random.Random(self._order_seed).shuffle(fastest_first)
        elif self._layout != "row-major" and self.chance(0.6):
            self.form.shuffle(fastest_first)
        strides, reach, spare = [0] * len(dims), 1, 3 if math.prod(dims) < 2**16 else 1
        for axis in fastest_first:
            step, gap = 1, 0
            if self._layout == "any" and spare and self.chance(0.3):
                spare, (step, gap) = spare - 1, self.choice(((2, 0), (3, 0), (1, 1), (1, 8), (1, 16)))
            strides[axis] = reach * step
            reach = strides[axis] * max(dims[axis], 1) + min(gap, 2 * dims[axis] * strides[axis])
            if dims[axis] == 1 and self.chance(0.2):
                strides[axis] = self.choice((0, 1, 7, 1000))
        return tuple(strides)
