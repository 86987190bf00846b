"""Time and peak memory of the working tree against a commit, in one run. Use an idle machine."""

import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from benchmarks.features import CASES, INTERFACES, SIZES, WORKS, cost_of
from benchmarks.sample_data import KINDS
from benchmarks.versions import Cost, Failed, Version


@dataclass
class Race:
    old: Version
    new: Version
    folder: Path
    results: Path
    has_failures: bool = False

    def measure(self, name: str, work: Callable[[Version], Cost], run: str | None = None) -> list[Cost]:
        """Does `work` with each version and shows the costs, with the accuracy in their copies of `run`."""
        try:
            old, new = costs = [work(self.old), work(self.new)]
        except Failed as failure:
            self.has_failures = True
            self.show(name, f"failed: {failure}", failure=str(failure))
            return []
        figures: dict[str, Any] = {"old": asdict(old), "new": asdict(new)}
        text = (
            f"{old.seconds / new.seconds:5.2f} times as fast ({old.seconds:.2f} s, now {new.seconds:.2f}); "
            f"{old.megabytes:,.0f} MB, now {new.megabytes:,.0f}"
        )
        if run is not None:
            before, now = (
                json.loads((v.folder / run / "report.json").read_text()) for v in (self.old, self.new)
            )
            are_alike = before["samples"] == now["samples"]
            text += "" if are_alike else "; the accuracies count different inputs"
            for key in ("clean_accuracy", "worst_case_accuracy") if are_alike else ():
                figures["old"][key], figures["new"][key] = before[key], now[key]
                text += f"; {key.removesuffix('_accuracy').replace('_', ' ')} {before[key]:.2%}, now {now[key]:.2%}"
            text += f"; {before['status']}, now {now['status']}"
        self.show(name, text, **figures)
        return costs

    def show(self, name: str, text: str, **figures: object) -> None:
        click.echo(f"{name:32} {text}")
        with self.results.open("a") as file:
            file.write(json.dumps({"case": name, **figures}) + "\n")


@click.group(help=__doc__)
@click.option("--against", required=True, metavar="COMMIT")
@click.option("--results", type=Path, default="build/benchmark.jsonl", help="Gains a line for each case.")
@click.pass_context
def main(context: click.Context, against: str, results: Path) -> None:
    folder = Path(context.with_resource(tempfile.TemporaryDirectory()))
    results.parent.mkdir(parents=True, exist_ok=True)
    context.obj = Race(Version(against, folder / "old"), Version(None, folder / "new"), folder, results)


@main.result_callback()
@click.pass_obj
def _exit_status(race: Race, *_: object, **__: object) -> None:
    if race.has_failures:
        raise click.ClickException("Some cases failed.")


@main.command()
@click.option("--kind", multiple=True, type=click.Choice(list(KINDS)))
@click.option("--work", multiple=True, type=click.Choice(WORKS))
@click.option("--interface", multiple=True, type=click.Choice(INTERFACES))
@click.option("--size", multiple=True, type=click.Choice(list(SIZES)))
@click.option("--all", "everything", is_flag=True, help="Every case, in place of the default pass.")
@click.pass_obj
def features(race: Race, everything: bool, **filters: tuple[str, ...]) -> None:
    """Each feature, on generated data. Filters choose among all cases."""
    chosen = [case for case in CASES if all(getattr(case, key) in v for key, v in filters.items() if v)]
    if not everything and not any(filters.values()):
        chosen = [case for case in chosen if case.is_usual]
    for _, of_one_kind in groupby(chosen, lambda case: case.kind):
        costs = {}
        for case in of_one_kind:
            costs[case] = large = race.measure(" ".join(case), partial(cost_of, case, data=race.folder))
            if case.size == "large" and large and (small := costs.get(case._replace(size="small"))):
                time, memory = large[1].seconds / small[1].seconds, large[1].megabytes / small[1].megabytes
                text = (
                    f"ten times the input takes {time:.1f} times as long, and {memory:.2f} times the memory"
                )
                race.show(" ".join(case[:3]), text, time_growth=time, memory_growth=memory)
        race.old.close()
        race.new.close()


@main.command()
@click.argument("preset", default="digits")
@click.pass_obj
def run(race: Race, preset: str) -> None:
    """`mtd-tf run`, with the preset as each version defines it."""
    race.measure(f"run {preset}", lambda version: version.command("run", preset, "--out", "run"), "run")


@main.command()
@click.argument("runs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--effort", default="standard")
@click.pass_obj
def audits(race: Race, runs: tuple[Path, ...], effort: str) -> None:
    """`mtd-tf evaluate` on copies of run folders that the older version can open."""

    def audit(source: Path, report: str, version: Version) -> Cost:
        copy = shutil.copytree(source, version.folder / f"{report}-run")
        return version.command("evaluate", copy, "--effort", effort, "--out", report)

    for place, source in enumerate(runs):
        race.measure(f"evaluate {source.name}", partial(audit, source, f"audit{place}"), f"audit{place}")


@main.command()
@click.argument("preset", default="digits")
@click.pass_obj
def jobs(race: Race, preset: str) -> None:
    """`mtd-tf train` with one job and with two."""

    def train(count: int, version: Version) -> Cost:
        return version.command("train", preset, "--jobs", count, "--out", f"jobs{count}")

    one, two = (race.measure(f"train {preset} --jobs {count}", partial(train, count)) for count in (1, 2))
    if one and two:
        old, new = (alone.seconds / together.seconds for alone, together in zip(one, two, strict=True))
        race.show("two jobs against one", f"{old:.2f} times as fast, now {new:.2f}", old=old, new=new)


if __name__ == "__main__":
    main()
