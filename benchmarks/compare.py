"""Benchmarks fusecomm beside its peers, saves the raw results, and prints Markdown tables."""

import argparse
import datetime
import re
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import results
from measure import machine, rounds
from measure.contestants import ROOT, build_python_package, fits
from measure.jobs import JOBS
from measure.processes import Skipped
from measure.suites import COLLECTIVES, MALLOC_OFFSET, SUITES, Choice
from render import page

PAGE = ROOT / "docs/performance.md"
PAGE_RESULTS = PAGE.with_suffix(".json")
BUDGETS = {name: seconds for name, (_, seconds) in (SUITES | JOBS).items()}


def sizes(text: str) -> list[int]:
    """Such as 8,64K,1MiB."""
    listed = []
    for word in text.split(","):
        if not (match := re.fullmatch(r"(\d+) *(?:([KMG])i?)?B?", word.strip(), re.IGNORECASE)):
            raise argparse.ArgumentTypeError(f"'{word}' is not a size, such as 8, 64K or 1M")
        listed.append(int(match[1]) << 10 * " KMG".index((match[2] or " ").upper()))
        if listed[-1] % 4 or not 0 < listed[-1] <= 1 << 30:
            raise argparse.ArgumentTypeError(f"'{word}' is not a multiple of 4 bytes, up to 1G")
    return listed


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="./dev compare", description=__doc__)
    add = parser.add_argument
    add("tables", nargs="*", metavar="TABLE", help=f"default: all of {', '.join(BUDGETS)}")
    add("--seconds", type=float, help="the budget of each table (default: its own)")
    add("--rounds", type=int, default=rounds.MOST_ROUNDS, help="the most rounds of single calls")
    add("--save", type=Path, metavar="FILE", help="save the raw results as JSON")
    add("--load", type=Path, metavar="FILE", help="measure nothing, and show these saved results")
    add("--resume", action="store_true", help="measure only what the saved file lacks")
    add("--every-peer", action="store_true", help="also show the time of every program")
    add("--write", action="store_true", help="save beside docs/performance.md, and rewrite that")
    add("--prepare", action="store_true", help="only install the peers and build the programs")
    add = parser.add_argument_group("for the tables of single calls").add_argument
    add("--sizes", type=sizes, default=(), metavar="LIST", help="such as 8,64K,1M")
    add(
        "--collectives",
        type=lambda text: text.split(","),
        default=(),
        metavar="LIST",
        help="for the tables collectives and offsets",
    )
    add("--peers", "--only", default="", metavar="REGEX", help="run just the peers that match")
    add("--against", type=Path, metavar="DIR", help="the peer is the fusecomm installed there")
    add("--ranks", type=int, default=2, help="at most the cores (default: 2)")
    add(
        "--offset",
        type=int,
        default=MALLOC_OFFSET,
        metavar="BYTES",
        help="of buffers from the start of a page (default: 16, as from malloc)",
    )
    return parser


def mistake_in(options: argparse.Namespace, choice: Choice) -> str | None:
    if unknown := set(options.tables) - set(BUDGETS):
        return f"there is no table {', '.join(unknown)}; use {', '.join(BUDGETS)}"
    if unknown := set(choice.collectives) - {"all_reduce", *COLLECTIVES}:
        return f"there is no collective {', '.join(unknown)}; use {', '.join(COLLECTIVES)}"
    if options.rounds < 1:
        return "--rounds must be at least 1"
    if choice.offset not in range(0, 4096, 4):
        return "--offset must be a multiple of 4, below 4096"
    if choice.ranks != 2 and (choice.ranks < 2 or not fits(choice.ranks)):
        return "--ranks must be from 2 to the number of cores"
    if choice.against and not (choice.against / "lib/libfusecomm.so.0").exists():
        return f"{choice.against} has no lib/libfusecomm.so.0; make it with ./dev install"
    if choice != Choice() and set(options.tables) & set(JOBS):
        return f"the options for single calls do not apply to {', '.join(JOBS)}"
    if options.write and (choice != Choice() or options.tables or options.save):
        return "--write takes every table with its defaults, and chooses the file itself"
    if options.resume and not (options.save or options.write):
        return "--resume needs --save or --write"
    try:
        re.compile(choice.peers)
    except re.error as error:
        return f"--peers is not a regular expression: {error}"
    return None


def measure(name: str, options: argparse.Namespace, choice: Choice) -> dict[str, Any]:
    seconds, start = options.seconds or BUDGETS[name], time.monotonic()
    entry: dict[str, Any]
    try:
        if name in JOBS:
            entry = {"data": JOBS[name][0](seconds)}
        else:
            suite = SUITES[name][0](choice).narrowed(choice)
            entry = {"data": rounds.measure(suite, seconds, options.rounds)}
    except Skipped as reason:
        entry = {"skipped": str(reason)}
    except Exception:  # The other tables are still worth having. The message may hold paths.
        traceback.print_exc()
        entry = {"failed": True}
    return {"seconds": round(time.monotonic() - start, 1), **entry}


def show(run: dict[str, Any], name: str, options: argparse.Namespace) -> None:
    body = page.section(run, name, options.every_peer)
    print(f"## {name} ({run['tables'][name]['seconds']:.0f} s)\n\n{body}\n", flush=True)


def measure_all(options: argparse.Namespace, choice: Choice) -> dict[str, Any]:
    file = PAGE_RESULTS if options.write else options.save
    run: dict[str, Any] = {
        "date": datetime.date.today().isoformat(),
        "commit": machine.commit(),
        "machine": machine.machine(),
        "software": machine.software(),
        "choice": {**vars(choice), "against": choice.against is not None},
        "tables": {},
    }
    if options.resume:
        earlier = results.load(file)
        if earlier["machine"] != run["machine"]:
            raise SystemExit(f"{file} is from another kind of machine")
        run = earlier
    for name in options.tables or (BUDGETS if choice == Choice() else SUITES):
        if "data" not in run["tables"].get(name, {}):
            run["tables"][name] = measure(name, options, choice)
            if file:
                results.save(run, file)
            show(run, name, options)
    return run


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    choice = Choice(**{key: getattr(options, key) for key in vars(Choice())})
    if mistake := mistake_in(options, choice):
        parser.error(mistake)
    if options.save and not options.save.parent.is_dir():
        parser.error(f"there is no folder {options.save.parent}")
    if options.prepare:
        build_python_package()
        return
    if options.load:
        run = results.load(options.load)
        try:
            print(page.machine(run), end="\n\n")
            for name in options.tables or run["tables"]:
                show(run, name, options)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise SystemExit(f"{options.load} lacks something, or is damaged: {error!r}") from None
    else:
        run = measure_all(options, choice)
    if options.write:
        results.save(run, PAGE_RESULTS)
        page.write(run, PAGE)
    if failed := [name for name, entry in run["tables"].items() if "failed" in entry]:
        sys.exit(f"These failed, and --resume tries them again: {', '.join(failed)}")


if __name__ == "__main__":
    main()
