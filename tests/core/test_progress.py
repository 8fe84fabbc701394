import pytest

from inspan.core import progress


@pytest.mark.parametrize(
    ("terminal", "quiet_seconds", "shown"), [("1", -1, True), ("1", 60, False), ("0", -1, False)]
)
def test_only_long_work_on_a_terminal_gets_a_bar(
    terminal, quiet_seconds, shown, capsys, monkeypatch
):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    for _ in range(2):  # the first must let go of the terminal
        with progress.counting("Adding [/up]", 4) as advance:
            advance(1)
        captured = capsys.readouterr()
        assert (
            "Adding [/up]" in captured.err and "25%" in captured.err if shown else not captured.err
        )
        assert not captured.out


def test_what_is_printed_meanwhile_stays_on_stdout(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    with progress.working("Waiting"):
        print("one")
    with progress.counting("Adding up", 2) as advance:
        advance(1)
        print("two")
    assert capsys.readouterr().out == "one\ntwo\n"
