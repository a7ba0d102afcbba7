"""A model's forward pass as a whole, and the work that it can leave out: padding and recomputation."""
