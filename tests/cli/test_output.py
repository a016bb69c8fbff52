import io

from rich.console import Console

from ttt.cli import output


def test_a_terminal_that_lacks_a_letter_gets_it_spelt_out(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="latin-1")
    monkeypatch.setattr(output, "out", Console(file=terminal, markup=False, highlight=False))
    output.say("Zoë in Łódź\x1b")
    assert terminal.buffer.getvalue().decode("latin-1") == "Zoë in \\u0141ód\\u017a\\x1b\n"
