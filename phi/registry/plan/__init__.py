"""What a call will do: bind its arguments, select a kernel, route its tensors, and keep the plan."""

from phi.registry.plan.route import Candidate, Copy, ListRoute, Plan, Route, Transform, TransformKind

# Users' pickles name these here.
__all__ = ["Candidate", "Copy", "ListRoute", "Plan", "Route", "Transform", "TransformKind"]
