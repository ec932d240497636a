"""How the package tells of a feature that does not work with the installed library."""

import logging


class MissingName(RuntimeError):
    """A feature needs a private name that the installed library lacks."""


def report(problem: object) -> None:
    """Logs a lost feature that has no call to fail. A warning's filter could make it raise."""
    logging.getLogger("tfa_optreg").warning("%s", problem)
