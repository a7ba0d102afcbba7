"""The subcommands of `dorabench` that are more than a few lines, and the options that they share."""
