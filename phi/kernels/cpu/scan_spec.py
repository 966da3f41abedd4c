"""What the generated scan of an optimizer's tensors takes. A member is a param, its grad, and its state's tensors."""

import ctypes

RECORD, COMPARE, RAISE_VERSIONS = range(3)
PARAM, GRAD, FIRST_STATE = range(3)  # columns
CHANGED = -1

# The words of a member's record. A digest is a hash of all that a plan depends on, and of where a target lies.
OBJECT, GRAD_SPAN, GRAD_DIGEST, WRITTEN_DIGEST, IS_PRESENT, TRAILS = range(6)
TRAIL = 3  # for each column, addresses that the last scan passed through


def record_words(columns: int) -> int:
    return TRAILS + TRAIL * columns


class ScanArguments(ctypes.Structure):
    """Arrays are int64. Those of tensors have a column after the other."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "task",
            "result",  # the number of members that have a grad, or CHANGED
            "state",  # the dict from each param to its dict of tensors
            "groups",  # the list of them, or 0
            "listed",  # their number, the key of their params and its hash; then each, its copy, length and params
            "members",
            "has_dense_grads",  # otherwise the caller looks at them
            "records",
            "keys",  # for each column its key, if it is state
            "key_hashes",
            "homes",  # for each tensor, its address as recorded
            "addresses",  # its address now; 0 in a member without a grad
            "spans",  # the bytes that it reaches over
            "ranges",  # the number of those that are written
            "starts",  # in order, from a 0 to one more, which is past all memory
            "ends",  # the furthest so far
        )
    )
