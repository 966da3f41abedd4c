"""What the generated scan of an optimizer's tensors takes. A member is a param, its grad, and its state's tensors."""

import ctypes

RECORD, COMPARE, RAISE_VERSIONS = range(3)
PARAM, GRAD, FIRST_STATE = range(3)  # columns
CHANGED = -1
TRAIL = 3


class ScanArguments(ctypes.Structure):
    """Arrays are int64. Those of tensors have a column after the other."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "task",
            "result",  # the number of members that have a grad, or CHANGED
            "state",  # the dict from each param to its dict of tensors
            "members",
            "columns",
            "params",  # for each member its object
            "keys",  # for each column its key, if it is state
            "key_hashes",
            "digests",  # for each tensor, as recorded: a hash of all that a plan depends on
            "homes",  # its address as recorded
            "addresses",  # its address now; 0 in a member without a grad
            "counters",  # its version counter, if it is written and has one
            "trails",  # what the last scan passed through: TRAIL addresses for each tensor, a member after the other
            "spans",  # the bytes that it reaches over
            "ranges",  # the number of those that are written
            "starts",  # in order, from a 0 to one more, which is past all memory
            "ends",  # the furthest so far
        )
    )
