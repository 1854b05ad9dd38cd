"""Many processes, with the single-process answer. Blocks are always cut from whole tensors."""
