"""The operator's commands, run in this process, as Python starts slowly in the lab."""

import json

from click.testing import CliRunner

from csi_driver.cli.main import main


def headroom(driver, *arguments, status=0, stdin=None):
    """The result, which has `stdout` and `stderr`. The driver need not run: only its file is used."""
    words = [*map(str, arguments), "--config", str(driver.config)]
    result = CliRunner().invoke(main, words, input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def as_json(driver, *arguments, **options):
    return json.loads(headroom(driver, *arguments, "--json", **options).stdout)
