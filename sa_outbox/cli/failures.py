"""Turns an error into one line and an exit code."""

import re
from collections.abc import Callable

import click

from sa_outbox.errors import OutboxError, SchemaError

NO, USAGE, DATABASE, SCHEMA, INTERRUPTED = 1, 2, 3, 4, 130

_PASSWORD = re.compile(r"(://[^\s:/]*:)\S*(?=@)|((?:password|passwd|pwd)(?:=|%3D))[^\s&;]+", re.I)


def exit_code(command: Callable[[], object]) -> int:
    """Run a command. Only a bug, ours or in the application's module, shows a traceback."""
    try:
        result = command()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return USAGE
    except click.UsageError as error:
        hint = f"\nTry '{error.ctx.command_path} --help'." if error.ctx else ""
        return _fail(USAGE, error.format_message(), hint)
    except click.ClickException as error:
        return _fail(NO, error.format_message())
    except (click.Abort, KeyboardInterrupt):
        return INTERRUPTED
    except SchemaError as error:
        return _fail(SCHEMA, reworded(str(error)))
    except OutboxError as error:
        return _fail(USAGE, str(error))
    except Exception as error:
        from sa_outbox.admin.outages import database_failure

        if (reason := database_failure(error)) is None:
            raise
        return _fail(DATABASE, reason)
    return result if isinstance(result, int) else 0


def printable(text: str) -> str:
    """Text that cannot move the cursor or recolour a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def reworded(advice: str) -> str:
    return advice.replace("call outbox.migrate()", "run `sa-outbox migrate`")


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", text)


def _fail(code: int, reason: str, hint: str = "") -> int:
    click.echo(f"Error: {printable(without_passwords(reason))}{hint}", err=True)
    return code
