"""Errors that a script prints as one line, without a traceback."""


class UsageError(ValueError):
    exit_status = 2  # the request cannot be met as it stands


class RunError(RuntimeError):
    exit_status = 1  # the run failed, and a traceback would not help
