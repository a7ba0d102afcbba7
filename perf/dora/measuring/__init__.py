"""What fusing gains on a trainer's own job, and the record that is left in its output folder."""
