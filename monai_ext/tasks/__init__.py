"""The logic behind the bundles; their JSON only wires it."""

from monai_ext.tasks.recorder import RunRecorder
from monai_ext.tasks.report import ReportWriter
from monai_ext.tasks.run import Run
from monai_ext.tasks.schedule import warmup_linear_decay

__all__ = ["ReportWriter", "Run", "RunRecorder", "warmup_linear_decay"]
