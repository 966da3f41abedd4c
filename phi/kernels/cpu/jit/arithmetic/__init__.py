"""Generated code that works on values. Its neighbours generate the loops around it."""
