"""Running a function in another process, where a crash or a hang only fails its test."""

import faulthandler
import multiprocessing
import os
import signal
import traceback

from numba.core.config import reload_config

PATIENCE = 900  # seconds, enough to compile every kernel on a busy machine

# Children of the server have used nothing yet, and need not import it all again.
multiprocessing.set_forkserver_preload(["tests.stress.preloaded"])


class Child:
    def __init__(self, method, function, *arguments):
        context = multiprocessing.get_context(method)
        self._answer, theirs = context.Pipe(duplex=False)
        self._process = context.Process(
            target=_serve, args=(theirs, dict(os.environ), function, arguments)
        )
        self._process.start()
        theirs.close()

    def outcome(self):
        """Whether the function returned, and its value or what went wrong."""
        try:
            return self._answer.recv()
        except EOFError:
            self._process.join()
            return False, f"The child hung or crashed, with status {self._process.exitcode}."
        finally:
            self._process.kill()
            self._process.join()

    def result(self):
        has_returned, value = self.outcome()
        assert has_returned, value
        return value


def fresh(function, *arguments):
    return Child("forkserver", function, *arguments).result()


def forked(function, *arguments):
    return Child("fork", function, *arguments).result()


def spawned(function, *arguments):
    return Child("spawn", function, *arguments).result()


def _serve(answer, environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    reload_config()  # Numba has read the variables of the test that started the server
    # A hung child shows where it waits, and ends itself even if its parent has gone.
    faulthandler.register(signal.SIGALRM, file=2, chain=True)
    signal.alarm(PATIENCE)
    try:
        answer.send((True, function(*arguments)))
    except BaseException:
        answer.send((False, traceback.format_exc()))
