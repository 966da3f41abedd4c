"""See the ops of torch: what each copies, and whose line it is."""
