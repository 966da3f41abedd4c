"""Run one seed's case, and hold it to the properties that all ops share."""

import math
import random
from contextlib import nullcontext
from fnmatch import fnmatchcase
from itertools import takewhile

import numpy as np
import torch

import phi
from tests.properties.case import itemised
from tests.properties.draw import Draw
from tests.properties.expected import exactly, real_parts
from tests.properties.operands import MARGIN, NOT_IN_NUMPY, NUMPY_KINDS, Operand, Placed, as_torch, host_copy
from tests.support import copies, threads
from tests.view_support import as_if_large, same_order

# Above this many elements the reference takes most of the time, so one variant will do.
ONE_VARIANT_FROM = 2**17


def run_seed(seed, op, generate, device):
    """The second variant finds the first one's plan, with other values in its tensors and numbers."""
    pretends = device != "cuda" and random.Random(f"{seed} large").random() < 0.3
    for_all = Draw(seed, 0, device).flags
    with as_if_large() if pretends else nullcontext(), phi.flags(for_all), threads(1):
        for variant in range(2):
            draw = Draw(seed, variant, device)
            trial = Trial(op, generate(draw), draw, device)
            description = f"{trial}{', as if large' * pretends}, variant {variant}"
            try:
                trial.run(repeats=variant == 0)
            except Exception as error:
                error.add_note(description)
                raise
            if max(math.prod(each.dims) for each in trial.case.operands.values()) >= ONE_VARIANT_FROM:
                break


class Trial:
    def __init__(self, op, case, draw, device):
        self.op, self.case, self.draw, self.device = op + "_" * bool(case.targets), case, draw, device
        self.wanted, self.keywords = list(case.expected), dict(case.attributes)
        if len(self.wanted) > 1 and draw.chance(0.15 if case.targets else 0.4):
            self.wanted = [name for name in self.wanted if draw.chance(0.5) or name in case.needs] or self.wanted[:1]
            self.keywords["outputs"] = self.wanted
        self.first = next(iter(case.operands.values()))
        dtypes = {each.dtype for each in itemised(case.expected).values() if each}
        if self.first.kind in NUMPY_KINDS and dtypes & NOT_IN_NUMPY:  # results are of its kind
            self.first.kind, self.first.on_host = "torch", False
        self.positional = draw.choice((0, 1, 2, 99))
        self.torch_seed = draw.data.getrandbits(63)

    def __str__(self):
        given = {name: each for name, each in self.case.inputs.items() if each is not None} | self.keywords
        arguments = ", ".join(f"{name}={value!r}" for name, value in given.items())
        return f"{self.op}({arguments}) with {self.draw.style} values and flags {self.draw.flags}"

    def run(self, repeats):
        shifts, traced = self._shifts(), self.draw.chance(0.5)
        results = self._call(shifts, traced)
        expected = self.case.expected | (self.case.completed(results) if self.case.completed else {})
        expected = itemised({name: each for name, each in expected.items() if name in self.wanted and each is not None})
        _check_all(results, expected)
        if not repeats:
            return
        same = {name: exactly(each) for name, each in results.items()}
        moved = self._shifts() if self.draw.chance(0.5) else shifts
        may_differ = self.case.sums and self.draw.on_gpu and moved != shifts
        _check_all(self._call(moved, not traced), expected if may_differ else same, "in a second call, ")
        if not (self.case.sums or self.case.rounds_stochastically) and self.draw.chance(0.25):
            for operand in shifts:
                operand.own = operand.values
                operand.strides = torch.empty(operand.dims, device="meta").stride()
            _check_all(self._call(shifts, traced), same, "for row-major inputs, ")

    def _shifts(self):
        """How many elements each operand lies past an aligned address."""
        options = (0,) if self.draw.chance(0.6) else (0, 0, 1, 2, 3, 4, 5, 8)
        return {operand: self.draw.choice(options) for operand in self.case.operands.values()}

    def _call(self, shifts, traced):
        """Host copies of the results, by name."""
        if not self.draw.flags.get("check_nan_inf"):
            return self._checked_call(shifts, traced)
        try:
            results = self._checked_call(shifts, traced)
        except phi.NonFiniteError:
            with phi.flags(check_nan_inf=False):
                results = self._checked_call(shifts, traced)
            assert not all(map(_is_finite, results.values())), "check_nan_inf refused finite results"
            return results
        for name, each in itemised(self.case.expected).items():
            if name in results and not each.unchanged:
                assert _is_finite(results[name]), f"check_nan_inf let {name} through"
        return results

    def _checked_call(self, shifts, traced):
        margin = self.draw.data.choice((0, MARGIN, MARGIN, MARGIN))
        placed = {operand: Placed(operand, self.device, shift, margin) for operand, shift in shifts.items()}
        given = {name: _given(value, placed) for name, value in self.case.inputs.items()}
        args = list(takewhile(lambda each: each is not None, given.values()))[: self.positional]
        kwargs = {name: each for name, each in list(given.items())[len(args) :] if each is not None} | self.keywords
        plan = phi.explain(self.op, *args, **kwargs)
        self._seed_torch()
        with phi.trace() if traced else nullcontext() as trace, threads(self.draw.data.randint(1, 4)):
            result = phi.run(self.op, *args, **kwargs)
        if traced:
            seen = [(event.kernel.name, copies(event), event.fallback, dict(event.aliases)) for event in trace.events]
            planned = (plan.kernel.name, copies(plan), plan.fallback, plan.aliases)
            assert seen == [planned], f"explain says {planned}, but the trace {seen}"
        self._check_plan(plan)
        results = dict(zip(self.case.expected, result if len(self.case.expected) > 1 else [result], strict=True))
        results = itemised({name: each for name, each in results.items() if each is not None})
        self._check_memory(results, placed, given, plan)
        return {name: host_copy(each) for name, each in results.items()}

    def _seed_torch(self):
        torch.default_generator.manual_seed(self.torch_seed)
        if self.device == "cuda":
            torch.cuda.manual_seed(self.torch_seed)

    def _check_plan(self, plan):
        flags, kernel, operands = self.draw.flags, plan.kernel, self.case.operands.values()
        disabled = flags.get("disabled_kernels", "")
        assert not fnmatchcase(kernel.name, disabled), f"{kernel.name} is disabled"
        strided = flags.get("use_stride_kernel", True) and disabled != "*_strided_*"
        strided = strided and (flags.get("use_stride_compute_kernel", True) or self.op == "contiguous")
        assert strided or kernel.layout != "STRIDED", f"{kernel.name} is STRIDED"
        assert disabled == "*_triton" or not plan.fallback, f"it fell back to {kernel.name}"
        if not strided:
            assert not plan.aliases, f"{kernel.name} aliases {plan.aliases}"
        elif not plan.fallback and all(each.kind in ("torch", "dense") and not each.on_host for each in operands):
            made = [copy for copy in copies(plan) if copy != ("learning_rate", "dtype")]
            assert not made, f"{kernel.name} needs the copies {made}"
            aliases = dict.fromkeys(self.case.aliases(self.wanted) if self.case.aliases else (), "dout")
            assert self.case.targets or plan.aliases == aliases, f"it aliases {plan.aliases}, not {aliases}"

    def _check_memory(self, results, placed, given, plan):
        case, written = self.case, set()
        expected, operands = itemised(case.expected), case.operands
        for name, result in results.items():
            output, bracket, item = name.partition("[")
            if output not in case.targets:
                self._check_new(name, result, placed, given, plan)
            elif operand := operands.get(case.targets[output] + bracket + item):
                assert result is placed[operand].given, f"{name} is not the object that was given"
                if not expected[name].unchanged:
                    written.add(operand)
                    assert placed[operand].version_rose, f"{name} kept its version"
        for name, operand in operands.items():
            placed[operand].check(name, operand in written)

    def _check_new(self, name, result, placed, given, plan):
        first = placed[self.first].given
        kind = np.ndarray if isinstance(first, np.ndarray) else type(first)
        assert type(result) is kind, f"{name} is a {type(result).__name__}, not a {kind.__name__}"
        tensor, operands = as_torch(result), self.case.operands.values()
        if not any(each.on_host for each in operands) and name not in ("beta1_pow_out", "beta2_pow_out", "rho_out"):
            assert tensor.device.type == self.device, f"{name} is on {tensor.device}"
        if not tensor.numel():
            return
        shared = [each for each in placed.values() if _lies_in(tensor, each.storage)]
        if name in plan.aliases:
            assert shared or plan.transforms, f"{name} is no view"
            return
        assert not shared, f"{name} is a view of {shared[0].operand}"
        assert _has_no_gaps(tensor), f"{name} has the strides {tensor.stride()}"
        if name in self.case.ordered_like and plan.kernel.layout == "STRIDED" and not plan.transforms:
            like = self.case.ordered_like[name](*map(as_torch, given.values()))
            assert same_order(tensor, like), f"{name} has the strides {tensor.stride()}, not {like.stride()}"


def _check_all(results, expected, when=""):
    assert results.keys() == expected.keys(), f"{when}the results are {list(results)}, not {list(expected)}"
    for name, each in expected.items():
        each.check(results[name], when + name)


def _given(value, placed):
    if isinstance(value, list):
        return [placed[each].given for each in value]
    return placed[value].given if isinstance(value, Operand) else value


def _is_finite(tensor):
    return all(part.double().isfinite().all() for part in real_parts(tensor))


def _lies_in(tensor, storage):
    return tensor.device == storage.device and 0 <= tensor.data_ptr() - storage.data_ptr() < storage.numel()


def _has_no_gaps(tensor):
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()
