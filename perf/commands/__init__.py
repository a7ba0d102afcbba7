"""The subcommands of `dorabench`, and the options that they share."""
