"""What verdicts, their tables and the report add to the processor time of `monai-ext predict`, without its start-up."""

import argparse
import contextlib
import logging
import tempfile
import time
from unittest import mock

from monai_ext.cli import main
from monai_ext.tasks.segmentation.prediction import certainty, saving
from monai_ext.workflow.saving import PredictionSaver


def only_write(saver, sample):
    saving.write_label_map(sample, saver.folder, None)


def seconds(model, inputs, has_verdicts):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if not has_verdicts:
            stack.enter_context(mock.patch.object(certainty.Certainty, "add", lambda *_: None))
            stack.enter_context(mock.patch.object(saving.LabelMapSaver, "save", only_write))
            stack.enter_context(mock.patch.object(saving.LabelMapSaver, "without_image", PredictionSaver.without_image))
        start = time.process_time()
        if main(["predict", model, inputs, folder]):
            raise SystemExit("The prediction failed.")
        return time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("inputs")
    parser.add_argument("--turns", type=int, default=2)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    times = [[seconds(arguments.model, arguments.inputs, has) for has in (False, True)] for _ in range(arguments.turns)]
    without, with_verdicts = map(min, zip(*times, strict=True))
    print(f"{without:.1f} s without verdicts, and {with_verdicts:.1f} s with them: {with_verdicts / without - 1:+.1%}")
