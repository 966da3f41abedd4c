"""Cut a graph into passes by level.

A call's float64 prologue, the scalars of each tensor in a list, and what follows a reduction all come of this one cut.
"""

from collections.abc import Container

from phi.compiler.graph import Graph
from phi.compiler.primitives import total


def schedule(graph: Graph, early: Container[str] = ()) -> list[Graph]:
    """Graphs that do its work in turns: all below the elements' level, then the elements, and again after reductions.

    There are two for each depth of reduction, and any may be empty. A value below the elements' level is computed
    once, and passed on as an output and an input of one name. A pass over elements computes again those that it
    needs, and has the terms of a reduction as the output "sum N", which the next pass takes added up. The `early`
    outputs are given by a pass on scalars, and all others by the last pass.
    """
    assert graph.skip is None, "it would also hold back what a pass hands on"
    nodes = graph.instructions
    depths: list[int] = []
    for node in nodes:
        depths.append(max((depths[at] for at in node.operands), default=0) + (node.operation == total.name))
    sums = {at: f"sum {at}" for at, node in enumerate(nodes) if node.operation == total.name}
    scalars = {
        at: f"scalar {at}" for at, node in enumerate(nodes) if not node.per_element and node.operation != "constant"
    }

    passes: list[Graph] = []
    outputs = [output for output in graph.outputs if output[0] not in early]
    for depth in reversed(range(max(depths, default=0) + 1)):
        passes.insert(0, Graph(nodes, tuple(outputs)).with_inputs(scalars))
        taken = {name for later in passes for name in later.inputs}
        outputs = [(name, at) for name, at in graph.outputs if name in early and depths[at] == depth]
        outputs += [(name, at) for at, name in scalars.items() if name in taken and depths[at] == depth]
        earlier = {at: name for at, name in scalars.items() if depths[at] < depth}
        passes.insert(0, Graph(nodes, tuple(outputs)).with_inputs(sums | earlier))
        outputs = [(name, nodes[at].operands[0]) for at, name in sums.items() if depths[at] == depth]
    return passes
