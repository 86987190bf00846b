"""The top of a report: the worst case in words, what it was measured on, and what is proved."""

from mtd_tf.auditing.report import Report
from mtd_tf.auditing.sections.next_step import WEAK, misses_most, verdict_metric
from mtd_tf.measuring.section import ReportSection
from mtd_tf.reports.blocks import Block, Heading, KeyFigures, Note, percent, percent_up

_PROOF_WORTH_A_HEADLINE = 0.05


class Overview(ReportSection):
    name = "overview"
    place = 0

    def headline(self, report: Report) -> list[str]:
        said = [self._worst_case(report)]
        if (found := report.detection) is not None and verdict_metric(report) == "detection-rate":
            said.append(
                f"Of the inputs that are not {found['benign']!r}, {percent(found['clean_detection_rate'])} are "
                f"detected, and {percent(found['detection_rate'])} when they try to pass as it."
            )
        # What is caught, alone, would flatter a model that flags everything.
        benign = report.exempt if found is None else found["benign"]
        if benign is not None and report.false_alarm_rate is None:
            said.append(f"False alarms were not measured, since no input is {benign!r}.")
        elif report.false_alarm_rate is not None:
            said.append(
                f"Of the {benign!r} inputs, {percent_up(report.false_alarm_rate)} raise a false alarm."
            )
        return said

    def _worst_case(self, report: Report) -> str:
        worst = percent(report.worst_case_accuracy)
        if not report.beats_majority:
            whole = report.whole_test_set
            return (
                f"Not measurably better than always answering the commonest class: without attack "
                f"{percent(whole['accuracy'])} of {whole['samples']:,} answers are right, and that would give "
                f"{percent(whole['majority_baseline'])}."
            )
        answers = "the answers"
        if report.exempt is not None:
            answers += f" to inputs that are not {report.exempt!r}"
        if report.status != "ok":
            floor = report.proved_accuracy
            lower = f"as low as the proved {percent(floor)}" if floor else "much lower"
            return f"Inconclusive: the attacks left {worst} of {answers} right, but the true worst case may be {lower}."
        floor = 0.0 if report.exhaustive else report.figure(proved=True)
        certain = f", and at least {percent(floor)} are proved to" if floor >= _PROOF_WORTH_A_HEADLINE else ""
        stay = f"{worst} of {answers} stay right{certain}."
        if report.worst_case_accuracy / max(report.clean_accuracy, 1e-9) < 0.1:
            return f"Broken: under attack only {stay}"
        stay = self.modality.recalls_in_words(report) or stay
        attacks = "every allowed change" if report.exhaustive else "the strongest attacks tried"
        is_weak = report.worst_case_accuracy < WEAK * report.clean_accuracy or misses_most(report)
        return f"{'Weak: under' if is_weak else 'Under'} {attacks}, {stay}"

    def sentences(self, report: Report) -> list[str]:
        low, high = report.confidence_interval
        drawn = ", drawn evenly from the classes" if report.balanced else ""
        which = f" that are not {report.exempt!r}" if report.exempt is not None else ""
        rules = "" if report.brief_threat == report.threat else " The report's page also has the exact rules."
        said = [
            f"Without attack {percent(report.clean_accuracy)} are right. Measured on {report.samples:,} {report.split} "
            f"inputs{which}{drawn}; the worst case's 95% interval is {percent(low)} to {percent(high)}.",
        ]
        if report.exempt is not None:
            said.append(f"No accuracy below counts the {report.exempt!r} inputs, which do not change.")
        elif report.balanced:
            samples, accuracy = report.whole_test_set["samples"], percent(report.whole_test_set["accuracy"])
            said.append(f"Of all {samples:,} clean inputs, as they come, {accuracy} are right.")
        if report.k < report.n:
            left = percent(report.resend["100"])
            said.append(f"An attacker who may resend each input 100 times leaves {left}.")
        if report.detection is not None or report.exempt is not None:  # A detector has more points to come.
            said = [" ".join(said)]
        return [*report.doubts, f"The attacker may {report.brief_threat}.{rules}", *said]

    def blocks(self, report: Report) -> list[Block]:
        counted = "" if report.exempt is None else f" of those not {report.exempt}"
        worst = ("worst case" if report.status == "ok" else "left so far") + counted
        once = ", one attempt" if report.is_random else ""
        figures = [
            (percent(report.clean_accuracy), "without attack" + (counted and f",{counted}")),
            (percent(report.figure()), worst + once),
        ]
        if report.is_random:
            figures.append((percent(report.figure(attempts=100)), f"{worst}, 100 attempts"))
        note = "A worst case is an upper bound: a better attack than ours would lower it."
        if report.exhaustive:
            note = "The worst case is exact on these inputs."
        elif report.figure(proved=True) >= _PROOF_WORTH_A_HEADLINE and report.proof is not None:
            figures.append((percent(report.figure(proved=True)), f"proved{once}"))
            note += " No attack within the threat can go below what is proved."
            if count := report.proof["spot_checked"]:
                note += f" The {count} proved inputs that are nearest to falling were attacked all the same."
        if verdict_metric(report) == "detection-rate":
            figures.append((percent(report.figure("detection-rate")), f"detected under attack{once}"))
        if report.false_alarm_rate is not None:
            figures.append((percent_up(report.false_alarm_rate), "false alarms"))
        if report.is_random:
            often = report.repeat_disagreement
            note += f" A clean input that is sent twice gets two labels {often:.2%} of the time."
        blocks = [KeyFigures(figures, main=1), Note(note)]
        if report.brief_threat != report.threat:
            blocks += [Heading("The exact rules of the threat"), Note(f"The attacker may {report.threat}.")]
        return blocks


class ProofSection(ReportSection):
    """Says what is proved. The figures are the audit's, since its gates rest on them."""

    name = "what_is_proved"
    place = 10

    def sentences(self, report: Report) -> list[str]:
        if report.exhaustive:
            return []
        if (proof := report.proof) is None:
            return [f"There is no proof, because {report.not_run['proofs']}."]
        floor = report.figure(proved=True)
        if floor < 0.001 and proof["method"] == "bounds":
            said = [f"Bounds prove nothing here. {proof['advice'] or ''}".strip()]
        else:
            found = percent(report.figure())
            said = [f"The true worst case is at least {percent(floor)} (proved) and at most {found} (found)."]
            if percent(floor) == found:
                said = [f"The proof and the attacks agree: the true worst case on these inputs is {found}."]
            if report.k < report.n:
                resent = percent(report.figure(attempts=100, proved=True))
                said[0] += f" With 100 attempts, {resent} is proved."
        if proof["method"] == "masks":
            said.append(
                "An image is proved if the network is right behind every pair of masks. One of them hides any "
                "sticker. The network runs once for each mask, and more often where they disagree."
            )
        if why := proof["unbounded_members"]:
            said.append(f"Some members count as wrong in the proof, because {why}.")
        if features := proof["features"]:
            points = features["curve"][1:4]
            listed = ", ".join(f"{percent(one['accuracy'])} against {one['features']}" for one in points)
            median = f" The median proof covers {features['median']}." if features["median"] else ""
            said.append(
                f"Each {self.modality.feature_name} reaches one member. Of all {features['samples']:,} "
                f"{report.split} inputs that may change, the vote's margin proves {listed}.{median}"
            )
        return said
