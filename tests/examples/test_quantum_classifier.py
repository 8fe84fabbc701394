import re

import pytest
import typer

pytest.importorskip("sklearn")

from examples.quantum_classifier import main


@pytest.mark.slow
def test_it_learns_to_tell_unseen_wines_apart(capsys):
    main(qubits=4, epochs=10, devices="cpu")
    right, total = re.search(
        r"inspan.qubit: (\d+) of (\d+) right", capsys.readouterr().out
    ).groups()
    assert int(right) >= 0.9 * int(total)


def test_an_error_is_one_line(capsys):
    with pytest.raises(typer.Exit):
        main(devices="tpu")
    assert re.fullmatch(r"error: Unknown device 'tpu'.*\n", capsys.readouterr().err)
