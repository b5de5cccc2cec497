"""The command line's arguments."""

import argparse


def parser() -> argparse.ArgumentParser:
    """Declares every command and its flags. The chosen command's name is stored as `command`."""
    root = argparse.ArgumentParser(
        prog="mpvaa", description="One vector a patient from health records, without labels."
    )
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        sentence = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=sentence)

    _train_flags(add("train", "train a model, or resume the run in --out"))
    _eval_flags(add("eval", "score a run's vectors beside the floors, or a predictor as it is"))
    _fit_flags(add("fit", "save a calibrated predictor of your labels, or resume the one in --out"))
    _predict_flags(add("predict", "write a predictor's predictions, one row for each that is asked for"))
    _embed_flags(add("embed", "write vectors for a cohort"))
    _risk_flags(add("risk", "write the chance of some events within some time, with no labels"))
    _inspect_flags(add("inspect", "show what would be read from a folder"))
    _prepare_flags(add("prepare", "write records that may not fit in memory as a store, for --data"))
    _plan_flags(add("plan", "say what a run would cost on some devices, without having them"))
    _selftest_flags(add("selftest", "try this machine's devices on generated records, and compare with the CPU"))
    _synth_flags(add("synth", "write a synthetic cohort as MIMIC-III tables"))
    _similar_flags(add("similar", "list a patient's nearest patients, or a code's nearest codes"))
    _explain_flags(add("explain", "show which events, visits and views drive a prediction or a vector"))
    _cluster_flags(add("cluster", "find subtypes of patients, and say how stable they are"))
    _export_flags(add("export", "write a run or a predictor for sharing, without ids and rare codes"))
    return root


def _add_run(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", metavar="RUN", help="a run folder")


def _add_run_or_predictor(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", metavar="RUN|PREDICTOR", help="a run folder, or what `mpvaa fit` wrote")


def _add_label_kind(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--label-kind",
        metavar="KIND",
        help="binary, multiclass, multilabel, regression or survival (default: detected)",
    )


def _add_data_of_run(command: argparse.ArgumentParser) -> None:
    command.add_argument("--data", metavar="DIR", help="the records (default: those that the run trained on)")


def _add_settings(
    command: argparse.ArgumentParser, config_help: str = "a config whose data.* options to read with"
) -> None:
    """Adds the flags of every command that reads records."""
    command.add_argument("--format", help="plain, mimic3, mimic4, meds, omop, eicu or fhir (default: detected)")
    command.add_argument("--config", metavar="NAME|FILE", help=config_help)
    command.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="section.key=value", help="change config settings"
    )


def _train_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--data", metavar="DIR", help="the records (default: a synthetic cohort)")
    command.add_argument("--out", metavar="RUN", help="the run folder (default: a new one under runs/)")
    _add_settings(command, "default, demo, tpu, sketch, paper or a TOML file (`default` with --data, else `demo`)")
    _add_hosts(command)


def _add_hosts(command: argparse.ArgumentParser) -> None:
    command.add_argument("--distributed", action="store_true", help="work on every host of a slice")
    command.add_argument("--coordinator", metavar="HOST:PORT", help="host 0's address, where JAX cannot detect it")
    command.add_argument("--hosts", type=int, help="with --coordinator: how many hosts there are")
    command.add_argument("--host-index", type=int, help="with --coordinator: this host's number, from 0")


def _eval_flags(command: argparse.ArgumentParser) -> None:
    _add_run_or_predictor(command)
    _add_data_of_run(command)
    command.add_argument(
        "--tasks", nargs="*", action="extend", metavar="NAME", help="default: all that the data supports"
    )
    command.add_argument("--labels", nargs="+", action="extend", metavar="FILE", help="your own labels, a task a file")
    command.add_argument("--outcome", metavar="FILE|CODES", help="codes to use in place of heart failure's")
    command.add_argument(
        "--compare", nargs="+", action="extend", default=[], metavar="NAME", help="baselines and ablations, or all"
    )
    command.add_argument("--seeds", type=int, help="train each method at this many seeds, and average")
    command.add_argument("--out", metavar="DIR", help="where the results go (default: RUN/eval)")
    _add_label_kind(command)
    command.add_argument(
        "--fitted-patients",
        metavar="refuse|skip|score",
        help="what to do with patients that a predictor was fitted on (default: refuse)",
    )
    _add_settings(command, "a config whose data.* and eval.* options to use")


def _fit_flags(command: argparse.ArgumentParser) -> None:
    _add_run(command)
    _add_data_of_run(command)
    command.add_argument("--labels", metavar="FILE", required=True, help="a file, in_hospital_death or long_stay")
    command.add_argument("--out", metavar="PREDICTOR", required=True, help="a new folder, or an unfinished predictor")
    command.add_argument("--finetune", action="store_true", help="train the network together with the head")
    _add_one_risk(command, "start from the model's own risk of a related event")
    _add_label_kind(command)
    _add_settings(command, "a config whose data.*, eval.* and fit.* options to use")


def _predict_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--allow-unknown", action="store_true", help="go on if the model does not know most events")
    command.add_argument("run", metavar="PREDICTOR", help="what `mpvaa fit` wrote")
    command.add_argument("--data", metavar="DIR", required=True, help="the records")
    command.add_argument("--out", metavar="FILE", required=True, help=".parquet or .csv")
    command.add_argument("--at", default="patients", metavar="patients|visits|FILE", help="where histories end")
    _add_settings(command)


def _cluster_flags(command: argparse.ArgumentParser) -> None:
    _add_run(command)
    _add_data_of_run(command)
    command.add_argument("--out", metavar="DIR", required=True, help="where the tables and the page go")
    command.add_argument("--k", type=int, metavar="N", help="how many clusters (default: chosen from 2 to 10)")
    command.add_argument("--labels", nargs="+", action="extend", metavar="FILE", help="outcomes to show by cluster")
    command.add_argument("--at", default="patients", metavar="patients|FILE", help="where each patient's history ends")
    command.add_argument("--seed", type=int, default=0)
    _add_settings(command)


def _embed_flags(command: argparse.ArgumentParser) -> None:
    _add_run(command)
    _add_data_of_run(command)
    command.add_argument("--out", metavar="FILE", required=True, help=".parquet, .csv or .npz")
    command.add_argument("--at", default="patients", metavar="patients|visits|TIMES_FILE", help="where histories end")
    command.add_argument("--view", help="dem, lab or notes: that view's pooled vector")
    _add_settings(command)
    _add_hosts(command)


def _risk_flags(command: argparse.ArgumentParser) -> None:
    _add_run(command)
    _add_data_of_run(command)
    command.add_argument(
        "--event",
        nargs="+",
        action="extend",
        required=True,
        help='such as death, visit/inpatient or "lab/creatinine > 2"',
    )
    command.add_argument(
        "--within", nargs="+", action="extend", required=True, metavar="DURATION", help="such as 24h, 30d or 5y"
    )
    command.add_argument("--at", default="patients", metavar="patients|visits|FILE", help="where histories end")
    command.add_argument("--out", metavar="FILE", required=True, help=".parquet or .csv")
    command.add_argument("--allow-unknown", action="store_true", help="go on if the model does not know most events")
    _add_settings(command)


def _add_one_risk(command: argparse.ArgumentParser, purpose: str) -> None:
    command.add_argument("--risk", default="", metavar="EVENT", help=purpose)
    command.add_argument("--within", default="", metavar="DURATION", help="with --risk: such as 24h, 30d or 5y")


def _inspect_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", metavar="DIR")
    command.add_argument("--model", metavar="RUN", help="say too how this run, export or predictor would read them")
    command.add_argument("--json", action="store_true", help="print JSON")
    _add_settings(command)


def _prepare_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", metavar="DIR")
    command.add_argument("--out", metavar="STORE", required=True, help="a new folder, or an unfinished store")
    command.add_argument(
        "--shard-rows", type=int, default=2_000_000, metavar="N", help="about how many rows a shard gets"
    )
    _add_settings(command)


def _plan_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--data", metavar="DIR", help="the records (default: a synthetic cohort)")
    command.add_argument("--devices", type=int, metavar="N", help="on all hosts (default: the topology's, or 1)")
    command.add_argument(
        "--hosts", dest="host_count", type=int, metavar="N", help="how many hosts (default: as on a TPU slice)"
    )
    command.add_argument("--topology", default="", metavar="v5e:2x4", help="compile for this slice, with libtpu")
    command.add_argument("--json", action="store_true", help="print JSON")
    _add_settings(command, "the config to train with (`default` with --data, else `demo`)")


def _selftest_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--out", metavar="DIR", help="a new run folder, which is kept (default: a temporary one)")
    command.add_argument("--json", action="store_true", help="print JSON")
    _add_hosts(command)
    _add_settings(command, "the config to try (`tpu`, or on a CPU `default`)")


def _synth_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("folder", metavar="DIR")
    command.add_argument("--patients", type=int, default=1000, help="default: 1000; the paper has 7499")
    command.add_argument("--seed", type=int, default=0)
    command.add_argument("--subtypes", type=int, metavar="N", help="give each patient exactly one of N conditions")


def _similar_flags(command: argparse.ArgumentParser) -> None:
    _add_run(command)
    subject = command.add_mutually_exclusive_group(required=True)
    subject.add_argument("--patient", metavar="ID")
    subject.add_argument("--code", help="such as 428.0, or diagnosis/ICD9/4280")
    _add_data_of_run(command)
    command.add_argument("--at", default="patients", metavar="TIME|visits|FILE", help="where histories end")
    command.add_argument("--top", type=int, default=10)
    command.add_argument("--json", action="store_true", help="print JSON")
    _add_settings(command)


def _explain_flags(command: argparse.ArgumentParser) -> None:
    _add_run_or_predictor(command)
    command.add_argument("--patient", metavar="ID", required=True)
    command.add_argument("--other", metavar="ID", help="explain the similarity to this patient")
    _add_one_risk(command, "explain the risk of this event")
    command.add_argument("--at", default="patients", metavar="TIME|FILE", help="where the history ends")
    command.add_argument("--class", dest="output", metavar="NAME", help="a predictor's class (default: the likeliest)")
    _add_data_of_run(command)
    command.add_argument("--out", metavar="FILE", help="write an HTML page too")
    command.add_argument("--top", type=int, default=10)
    _add_settings(command)


def _export_flags(command: argparse.ArgumentParser) -> None:
    _add_run(command)
    command.add_argument("--out", metavar="DIR", required=True)
    command.add_argument(
        "--min-patients", type=int, default=10, help="leave out codes and terms of fewer training patients"
    )
