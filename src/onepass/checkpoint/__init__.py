"""Finding, checking and reading a checkpoint's files. Nothing in a checkpoint is ever imported or run."""
