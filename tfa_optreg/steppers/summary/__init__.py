"""The text of `optimizer.summary()`: a header, a table of the variables, and useless selectors."""

from tfa_optreg.steppers.base import Stepper
from tfa_optreg.steppers.summary import header, table


def text(root: Stepper, expand: bool) -> str:
    lines = header.lines(root) + table.lines(root, expand)
    for stepper in root.steppers():
        lines += stepper.useless_selectors()
    return "\n".join(lines)
