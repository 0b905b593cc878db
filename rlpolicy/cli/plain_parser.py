"""The parser of the commands that start without torch or Lightning."""

import argparse
import re
from typing import NoReturn

from rlpolicy.errors import ConfigError, did_you_mean


class PlainParser(argparse.ArgumentParser):
    """Raises `ConfigError` in place of printing the usage."""

    def error(self, message: str) -> NoReturn:
        stray = re.match(r"unrecognized arguments: (\S+)", message)
        hint = did_you_mean(stray[1], self._option_string_actions) if stray else ""
        raise ConfigError(f"{message[0].upper()}{message[1:]}.{hint} `{self.prog} --help` lists the options.")
