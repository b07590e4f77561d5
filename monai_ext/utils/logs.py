"""Who speaks in a job of several processes.

A module's own logger warns on every rank, since what one rank finds in its cases no other knows of.
"""

import logging

job_logger = logging.getLogger("monai_ext.job")
"""For warnings that all ranks raise alike. Only rank 0 shows them."""


def announce(message: str, *values: object) -> None:
    """Say on rank 0 what a user must not miss. Where information is not shown, as in a bare script, it is a warning."""
    job_logger.log(logging.INFO if job_logger.isEnabledFor(logging.INFO) else logging.WARNING, message, *values)


def leave_progress_to_first_rank() -> None:
    """On a rank other than 0, drop information and the `job_logger`'s warnings."""
    logging.disable(logging.INFO)
    job_logger.setLevel(logging.ERROR)
