"""The user code of the archived scenarios. Stored outcomes depend on it, so never change what it does."""

from evolink_flows.checks import CheckResult


def score_candidate(file, generation):
    return 1.0 if generation.candidate == 2 else 0.5


def is_sharp(file, generation):
    is_blurred = generation.row_id == "blurred" or (generation.row_id, generation.candidate) == ("vase", 1)
    return CheckResult(False, 0.2, "The edges are soft.") if is_blurred else CheckResult(True, 0.9)


def has_logo(file, generation):
    if generation.row_id == "raised":
        raise ConnectionError("The logo service is unreachable.")
    return generation.row_id != "unchecked-bad"
