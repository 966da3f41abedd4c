"""The ops over lists of tensors, such as all of a model's params."""

from phi.ops.merged import adam, clip, norm, radam  # noqa: F401
