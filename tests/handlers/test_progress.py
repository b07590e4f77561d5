import logging
import os
import pty
import sys
import termios

from monai_ext.handlers import ProgressHandler
from tests.support import toy


def test_plain_lines_off_a_terminal(caplog, capsys):
    caplog.set_level(logging.INFO, "monai_ext")
    toy.train(train_handlers=[ProgressHandler()], decollate=True)
    lines = [record.message for record in caplog.records if record.name.startswith("monai_ext")]
    assert [line.split(":")[0] for line in lines] == ["Epoch 1/2, step 3", "Epoch 2/2, step 6"]
    assert all("loss 0." in line and "left" in line for line in lines) and "\r" not in capsys.readouterr().err


def test_one_bar_on_a_terminal(monkeypatch):
    reader, writer = pty.openpty()
    if hasattr(termios, "tcsetwinsize"):
        termios.tcsetwinsize(writer, (24, 100))
    with open(writer, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        toy.train(train_handlers=[ProgressHandler()])
        print("<end>", file=terminal, end="", flush=True)
        received = b""
        while not received.endswith(b"<end>"):  # a terminal hands its text over in pieces
            received += os.read(reader, 2**16)
        shown = received.decode()
    os.close(reader)
    assert shown.count("\n") == 1 and "epoch 2/2" in shown and "6/6 [00:00<00:00" in shown and "loss 0." in shown
