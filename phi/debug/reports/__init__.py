"""A plan as text, and a trace as a page, as a Chrome trace, or beside another."""
