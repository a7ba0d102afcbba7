"""The parts of the Import page."""

PARAMETERS: tuple[str, ...] = ()
