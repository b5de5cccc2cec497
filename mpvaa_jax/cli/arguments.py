"""The command line's arguments."""

import argparse


def _reading(command: argparse.ArgumentParser, config_help: str = "a config whose data.* options to read with") -> None:
    command.add_argument("--format", help="plain, mimic3, mimic4, meds or omop (default: detected)")
    command.add_argument("--config", metavar="NAME|FILE", help=config_help)
    command.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="section.key=value",
        help="change config settings",
    )


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="mpvaa", description="One vector a patient from health records, without labels."
    )
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str, *, run: bool = False) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if run:
            command.add_argument("run", metavar="RUN", help="a run folder")
        return command

    own_data = "the records (default: those that the run trained on)"
    train = add("train", "train a model, or resume the run in --out")
    train.add_argument("--data", metavar="DIR", help="the records (default: a synthetic cohort)")
    train.add_argument("--out", metavar="RUN", help="the run folder (default: a new one under runs/)")
    _reading(train, "demo, default, paper, tpu or a TOML file (default: `default` with --data, else `demo`)")
    train.add_argument("--distributed", action="store_true", help="train on every host of a slice")
    train.add_argument("--coordinator", metavar="HOST:PORT", help="host 0's address, where JAX cannot detect it")
    train.add_argument("--hosts", type=int, help="with --coordinator: how many hosts there are")
    train.add_argument("--host-index", type=int, help="with --coordinator: this host's number, from 0")

    evaluate = add("eval", "score a run's vectors beside the floors, into RUN/eval/", run=True)
    evaluate.add_argument("--data", metavar="DIR", help=own_data)
    evaluate.add_argument(
        "--tasks", nargs="*", action="extend", metavar="NAME", help="default: all that the data supports"
    )
    evaluate.add_argument("--labels", nargs="+", action="extend", metavar="FILE", help="your own labels, a task a file")
    evaluate.add_argument("--outcome", metavar="FILE|CODES", help="codes to use in place of heart failure's")
    evaluate.add_argument(
        "--compare",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="baselines and ablations, or all",
    )
    evaluate.add_argument("--seeds", type=int, help="train each method at this many seeds, and average")
    evaluate.add_argument("--out", metavar="DIR", help="where the results go (default: RUN/eval)")
    _reading(evaluate, "a config whose data.* and eval.* options to use")

    embed = add("embed", "write vectors for a cohort", run=True)
    embed.add_argument("--data", metavar="DIR", help=own_data)
    embed.add_argument("--out", metavar="FILE", required=True, help=".parquet, .csv or .npz")
    embed.add_argument("--at", default="patients", metavar="patients|visits|TIMES_FILE", help="where histories end")
    embed.add_argument("--view", help="dem, lab or notes: that view's pooled vector")
    _reading(embed)

    inspect = add("inspect", "show what would be read from a folder")
    inspect.add_argument("data", metavar="DIR")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    _reading(inspect)

    synth = add("synth", "write a synthetic cohort as MIMIC-III tables")
    synth.add_argument("folder", metavar="DIR")
    synth.add_argument("--patients", type=int, default=1000, help="default: 1000; the paper has 7499")
    synth.add_argument("--seed", type=int, default=0)

    similar = add("similar", "list a patient's nearest patients, or a code's nearest codes", run=True)
    subject = similar.add_mutually_exclusive_group(required=True)
    subject.add_argument("--patient", metavar="ID")
    subject.add_argument("--code", help="such as 428.0, or diagnosis/ICD9/4280")
    similar.add_argument("--data", metavar="DIR", help=own_data)
    similar.add_argument("--top", type=int, default=10)
    similar.add_argument("--json", action="store_true", help="print JSON")
    _reading(similar)

    explain = add("explain", "show which codes, visits and views drive a patient's vector", run=True)
    explain.add_argument("--patient", metavar="ID", required=True)
    explain.add_argument("--other", metavar="ID", help="explain the similarity to this patient")
    explain.add_argument("--data", metavar="DIR", help=own_data)
    explain.add_argument("--out", metavar="FILE", help="write an HTML page too")
    explain.add_argument("--top", type=int, default=10)
    _reading(explain)

    export = add("export", "write a folder that is safe to share: the model, and nothing about patients", run=True)
    export.add_argument("--out", metavar="DIR", required=True)
    export.add_argument(
        "--min-patients", type=int, default=1, help="leave out codes and terms of fewer training patients"
    )
    return root
