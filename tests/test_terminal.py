from tasks import terminal


def test_a_remark_between_slow_steps_does_not_hide_their_progress(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "SECONDS_BETWEEN_LINES", 0)
    shown = terminal.Terminal()
    shown.progress("train", 0, 4)
    shown.remark("train", "no word")
    shown.progress("train", 1, 4)
    assert "25%" in capsys.readouterr().err
