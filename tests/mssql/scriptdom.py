"""Microsoft's T-SQL parser. It runs in a process of its own, to keep .NET out of the tests'."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_TOOLS = Path(__file__).parents[2] / ".tools"
_LIBRARY = _TOOLS / "Microsoft.SqlServer.TransactSql.ScriptDom.dll"
_DOTNET = _TOOLS / "dotnet" / "lib" / "dotnet"


def is_installed():
    return _LIBRARY.exists() and _DOTNET.exists()


@contextmanager
def parser():
    """Yield a function that gives a script's first syntax error, or None."""
    dotnet = {"DOTNET_ROOT": str(_DOTNET), "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__], env=os.environ | dotnet, **pipes) as process:

        @cache
        def syntax_error(script):
            print(json.dumps(script), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield syntax_error
        process.kill()


def _serve():
    from pythonnet import load

    load("coreclr")
    import clr

    clr.AddReference(str(_LIBRARY))
    from Microsoft.SqlServer.TransactSql.ScriptDom import TSql130Parser
    from System.IO import StringReader

    grammar = TSql130Parser(True)  # SQL Server 2016, the oldest that the store accepts
    for line in sys.stdin:
        _, errors = grammar.Parse(StringReader(json.loads(line)), None)
        print(json.dumps(errors[0].Message if errors.Count else None), flush=True)


if __name__ == "__main__":
    _serve()
