"""Print a program as a small Python function, for Triton or NumPy to run.

Printing is used because Triton's versions differ in how they handle a program given as nested constexpr tuples.
"""

from collections.abc import Mapping, Sequence

from phi.compiler.graph import Graph

OPERATORS = {
    "spread": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "bit_and": "{0} & {1}",
    "bit_or": "{0} | {1}",
    "shift_left": "{0} << {1}",
    "shift_right": "{0} >> {1}",
}


def print_function(program: Graph, inputs: Sequence[str], templates: Mapping[str, str]) -> str:
    """The source of `functor(inputs) -> (skip, outputs)`, with a line for each instruction.

    Templates are looked up by "operation.dtype note", then "operation.dtype", then "operation". Names become
    positions, so the source holds no text of a user's.
    """
    lines = ["def functor(inputs):"]
    for index, step in enumerate(program.instructions):
        if step.operation == "input":
            operands = [f"inputs[{inputs.index(step.text)}]"]
        elif step.operation == "constant":
            operands = [f"float('{step.number!r}')" if step.dtype.is_floating else repr(step.number)]
        else:
            operands = [f"v{operand}" for operand in step.operands]
        typed = f"{step.operation}.{step.dtype}"
        template = templates.get(f"{typed} {step.text}") or templates.get(typed) or templates[step.operation]
        lines.append(f"    v{index} = {template.format(*operands, dtype=step.dtype, to=step.text)}")
    skip = "False" if program.skip is None else f"v{program.skip}"
    lines.append(f"    return {skip}, ({''.join(f'v{index}, ' for _, index in program.outputs)})")
    return "\n".join(lines) + "\n"
