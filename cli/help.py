"""Lays out `--help`: flags under headings, and a line for each preset."""

import click

from mtd_tf.runs.config.loading import preset_names, preset_summary

HEADINGS = {
    "Your data": "--data --test-data --label --split",
    "Your model": "--model --output --preprocess --import",
    "What the attacker may change": "--epsilon --norm --range --threat",
    "For a detector": "--benign --false-alarms --threshold",
    "Training": "--train-effort --jobs --scheduler",
    "Attacks": "--effort --samples --queries --attack --aim --targeted --target-class --share --targets",
    "What to reproduce": "--dataset --quick",
    "Rotation": "--leaked --reset-baseline",
    "Listening": "--host --port --max-request-mb --upstream",
    "Watching callers": "--on-probing --caller-header",
    "Results": "--out --to --baseline --all-k --save-examples --all --force",
    "Pass or fail, for CI": "--fail-under --metric --proved --attempts",
    "Only for a model at a URL": "--max-queries --rate --timeout --retries",
    "General": "--set --help",
}
"""The headings and their flags, in the order shown."""


class Command(click.Command):
    """A command whose help groups its flags."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {
            flag: record
            for option in self.get_params(ctx)
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx))
            for flag in option.opts
        }
        for heading, flags in HEADINGS.items():
            if rows := [records[flag] for flag in flags.split() if flag in records]:
                with formatter.section(heading):
                    formatter.write_dl(rows, col_max=24)


class CommandWithPresets(Command):
    """A command that takes a preset's name, and whose help lists them."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("CONFIG is a YAML file, or one of these presets"):
            formatter.write_dl([(name, preset_summary(name)) for name in preset_names()])
