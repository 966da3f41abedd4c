"""Doing it: find a call's plan, check what no plan can know, copy and launch."""

from phi.registry.execute import direct_call as direct_call  # sets its hook
