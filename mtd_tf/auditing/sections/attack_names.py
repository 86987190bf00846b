"""What each attack's name means, for a reader who has never met it."""

_MEANINGS = {
    "noise": "one random change",
    "transfer": "attacks a stand-in model, and sends the result",
    "transfer-own-keys": "attacks a stand-in model behind other keys",
    "label-only": "searches by the labels that come back",
    "averaged-scores": "searches by the scores that come back",
    "square": "tries random patches, and keeps those that help",
    "local-search": "tries one edit at a time, with restarts",
    "fgsm": "one step along the gradient",
    "bim": "small steps along the gradient",
    "pgd": "small gradient steps from a random start",
    "apgd": "gradient steps that tune their own size",
    "per-byte": "picks the most harmful value of each pixel",
    "smoothed-gradients": "follows gradients that are averaged over noise",
    "differences": "measures each value's effect, without gradients",
    "vote": "fools one more member at a time",
    "edits": "searches sequences of edits",
    "every-edit": "tries every single edit",
    "disguise": "hides words, or pads the text",
    "columns": "combines the most harmful changes to columns",
    "few-pixels": "sets the few most harmful pixels",
    "physical": "searches turns, light and stickers",
    "smooth": "adds smooth waves to the signal",
    "jsma": "changes the most telling values, with no budget",
    "cw": "seeks the smallest change, with no budget",
    "generator": "trains a network to make changes, with no budget",
    "branch and bound": "searches the trees themselves",
    "exhaustive": "tries every allowed input",
}
ABOUT_NAMES = "A number in a name counts the attack's steps or candidates."


def meaning(title: str) -> str:
    """Explains a title such as "apgd-100 (escalated)". Gives "" for an attack of another package."""
    names = [name for name in _MEANINGS if f"{title} ".startswith((f"{name} ", f"{name}-"))]
    return _MEANINGS[max(names, key=len)] if names else ""
