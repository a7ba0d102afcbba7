"""What the library writes into an output folder, and `dorabench import` reads. See docs/measuring.md."""

RECORD_NAME = "dorabench.json"
VERSION_KEY, VERSION = "dorabench_record", 1
