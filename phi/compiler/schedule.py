"""Cut a graph into passes by level.

A call's float64 prologue, the scalars of each tensor in a list, and what follows a reduction all come of this one cut.
"""

from collections.abc import Container, Iterable

from phi.compiler.graph import REDUCTIONS, Graph


def schedule(graph: Graph, early: Container[str] = (), kept: Iterable[int] = ()) -> list[Graph]:
    """Graphs that do its work in turns: all below the elements' level, then the elements, and again after reductions.

    There are two for each depth of reduction, and any may be empty. A value below the elements' level is computed
    once, and passed on as an output and an input of one name. A pass over elements computes again those that it
    needs, but for the `kept` nodes. It has the terms of a reduction as the output "sum N" or "max N", which the next
    pass takes reduced. An `early` output is given by the first pass that can, and all others by the last pass.
    """
    assert graph.skip is None, "it would also hold back what a pass hands on"
    nodes, depths = graph.instructions, graph.depths
    reductions = {at: f"{node.operation} {at}" for at, node in graph.nodes_of(*REDUCTIONS).items()}
    handed_on = {at: f"kept {at}" for at in kept} | {
        at: f"scalar {at}" for at, node in enumerate(nodes) if not node.per_element and node.operation != "constant"
    }

    passes: list[Graph] = []
    outputs = [output for output in graph.outputs if output[0] not in early]
    for turn in reversed(range(2 * max(depths, default=0) + 2)):
        depth, on_elements = divmod(turn, 2)
        taken = {name for later in passes for name in later.inputs}
        offered = [output for output in graph.outputs if output[0] in early]
        offered += [(name, at) for at, name in handed_on.items() if name in taken]
        outputs += [(name, at) for name, at in offered if 2 * depths[at] + nodes[at].per_element == turn]
        earlier = {at: name for at, name in handed_on.items() if 2 * depths[at] + nodes[at].per_element < turn}
        passes.insert(0, Graph(nodes, tuple(outputs)).with_inputs(reductions | earlier))
        reduced = [(name, nodes[at].operands[0]) for at, name in reductions.items() if depths[at] == depth]
        outputs = [] if on_elements else reduced
    return passes
