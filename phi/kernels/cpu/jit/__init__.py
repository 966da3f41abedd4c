"""The code generator, and all use of llvmlite. Imported when a CPU call is first planned."""
