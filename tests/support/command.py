"""Runs the installed command."""

import json
import os
import subprocess


def run(arguments, *more, status=0, env=None, prefix=()):
    command = [*prefix, "fusecomm", *arguments.split(), *map(str, more)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=200
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def report(arguments, *more, **options):
    return json.loads(run(arguments, *more, "--json", **options).stdout)


def refusal(arguments, *more, **options):
    done = run(arguments, *more, status=2, **options)
    assert done.stdout == ""
    return done.stderr
