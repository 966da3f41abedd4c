"""What a gradient is compared with: autograd of the reference, or finite differences."""
