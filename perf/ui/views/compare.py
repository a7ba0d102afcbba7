"""The parts of the Compare page."""

PARAMETERS = ("before", "after", "threshold")
