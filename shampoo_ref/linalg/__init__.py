"""Linear algebra on stacks of blocks: Gram matrices, mode products, norms and inverse roots."""
