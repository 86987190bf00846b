"""What is proved, in plain words."""

from mtd_tf.auditing.result import Report
from mtd_tf.auditing.sections import Certificate
from mtd_tf.reports.blocks import percent


def proved(report: Report) -> list[str]:
    if report.exhaustive:
        return []
    if (proof := report.proof) is None:
        return [f"There is no proof, because {report.not_run['proofs']}."] * ("proofs" in report.not_run)
    floor, said = report.figure(proved=True), []
    if floor < 0.001 and proof["method"] == "bounds":
        advice = "pool.split: features" if report.norm == "l0" else "training.method: interval"
        said.append(
            "Bounds prove nothing here." + f" For a pool that they can, set {advice}." * (report.norm != "l2")
        )
    else:
        resent = percent(report.figure(attempts=100, proved=True))
        said.append(
            f"The true worst case is at least {percent(floor)} (proved) and at most {percent(report.figure())} (found)."
            + f" With 100 attempts, {resent} is proved." * (report.k < report.n)
        )
    if why := proof["unbounded_members"]:
        said.append(f"Some members count as wrong in the proof, because {why}.")
    if features := proof["features"]:
        points = features["curve"][1:4]
        listed = ", ".join(f"{percent(point['accuracy'])} against {point['features']}" for point in points)
        median = f" The median proof covers {features['median']}." * bool(features["median"])
        said.append(
            f"Each {feature_name(report)} reaches one member. Of all {features['samples']:,} {report.split} inputs "
            f"that may change, the vote's margin proves {listed}.{median}"
        )
    return said


def feature_name(report: Report) -> str:
    return "column" if report.modality == "table" else "pixel"


def certified(certificate: Certificate, k: int, n: int) -> str:
    """A sentence on the most poisoned units (one at least) that keep 90% of the certified accuracy."""
    clean, *poisoned = certificate["curve"]
    holding = [point for point in poisoned if point["full_vote"] >= 0.9 * clean["full_vote"] > 0]
    point = (holding or poisoned[:1])[-1]
    count = point["poisoned"]
    which = " that are not benign" * (certificate["samples"] < len(certificate["radius"]))
    drawn = f" A draw of {k} is right on at least {percent(point['random_vote'])}." if k < n else ""
    return (
        f"With any {count} training {certificate['unit']}{'s' * (count > 1)} added or removed, the full vote is "
        f"certain to be right on {percent(point['full_vote'])} of {certificate['samples']:,} clean inputs"
        f"{which}.{drawn}"
    )
