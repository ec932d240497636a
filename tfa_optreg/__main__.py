"""Usage: python -m tfa_optreg (list [PATTERN] | show NAME) [--usr_dir DIR]"""

from tfa_optreg import cli

cli.run()
