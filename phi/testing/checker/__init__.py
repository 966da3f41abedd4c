"""`check`: take a kernel through its cases, and report what fails."""
