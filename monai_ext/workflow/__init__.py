"""What all bundles share. Their JSON only wires it."""

from monai_ext.workflow.recorder import RunRecorder
from monai_ext.workflow.report import ReportWriter
from monai_ext.workflow.run import Run
from monai_ext.workflow.schedule import warmup_linear_decay

__all__ = ["ReportWriter", "Run", "RunRecorder", "warmup_linear_decay"]
