"""The text of `optimizer.summary()`: a header, a table of the variables, and useless selectors."""

from tfa_optreg.steppers import requests
from tfa_optreg.steppers.base import Stepper
from tfa_optreg.steppers.summary import header, table


def text(root: Stepper, expand: bool) -> str:
    lines = header.lines(root) + table.lines(root, expand)
    lines += [doubt.message for doubt in requests.doubts_about(root)]
    return "\n".join(lines)
