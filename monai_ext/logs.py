"""Who speaks in a job of several processes.

A module's own logger warns on every rank, since what one rank finds in its cases no other knows of.
"""

import logging

job_logger = logging.getLogger("monai_ext.job")
"""For warnings that all ranks raise alike. Only rank 0 shows them."""


def leave_progress_to_first_rank() -> None:
    """On a rank other than 0, drop information and the `job_logger`'s warnings."""
    logging.disable(logging.INFO)
    job_logger.setLevel(logging.ERROR)
