"""What a trace and torch's profiler see of a call."""
