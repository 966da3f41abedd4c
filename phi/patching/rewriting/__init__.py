"""Change calls in a block's `forward`, where its source shows that nothing comes between them."""
