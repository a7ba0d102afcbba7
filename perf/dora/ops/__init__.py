"""The arithmetic, on plain tensors: its definition, and the back ends that run it fast."""
