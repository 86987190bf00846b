"""The entry point, and the one place where errors become messages and exit statuses."""

from typing import Any

import click

from mtd_tf.cli import auditing, building, serving
from mtd_tf.cli.output import show_progress
from mtd_tf.core.errors import InputError, Refused, printable
from mtd_tf.core.threads import interruptible


class BadInput(click.ClickException):
    exit_code = 2


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with interruptible():
                return super().invoke(ctx)
        except Refused as error:
            raise click.ClickException(str(error)) from None
        except InputError as error:
            raise BadInput(str(error)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            place = f": {error.filename}" if error.filename else ""
            message = f"{error.strerror or error}{place}. Mend that and run the command again."
            raise BadInput(printable(message)) from None
        except KeyboardInterrupt:
            click.echo("\nStopped. Finished members are kept; the same command goes on from there.", err=True)
            raise SystemExit(130) from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="mtd-tf")
def main() -> None:
    """Moving-target defense for Keras classifiers: train a pool, attack it, export it.

    Start with `mtd-tf run`. Exit status: 0 done, 1 a threshold was not met, 2 bad input.
    """
    show_progress()


for command in (
    building.run,
    building.train,
    auditing.evaluate,
    serving.export,
    serving.serve,
    serving.predict,
    serving.rotate,
    serving.rollback,
    building.poison,
    building.reproduce,
    building.init,
):
    main.add_command(command)
